// More live values than its 64 registers: the build's check for spills has to refuse it.

__global__ void __launch_bounds__(1024) spill(volatile float* data) {
  float values[128];
#pragma unroll
  for (int i = 0; i < 128; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < 128; ++i) data[i] = values[127 - i];
}
