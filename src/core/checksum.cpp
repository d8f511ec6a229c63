#include "core/checksum.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iomanip>
#include <vector>

#include "core/text.h"

namespace trimtab {
namespace {

using std::uint64_t;

constexpr uint64_t kPrimes[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};

uint64_t absorb(uint64_t state, uint64_t word) {
  return std::rotl(state + word * kPrimes[1], 31) * kPrimes[0];
}

template <class Word>
uint64_t take(const unsigned char*& cursor) {
  Word word = 0;
  std::memcpy(&word, cursor, sizeof word);
  cursor += sizeof word;
  return word;
}

}  // namespace

uint64_t checksum(const void* data, std::int64_t bytes, uint64_t seed) {
  const auto* cursor = static_cast<const unsigned char*>(data);
  const unsigned char* end = cursor + bytes;
  uint64_t sum = seed + kPrimes[4];
  if (bytes >= 32) {
    uint64_t lanes[] = {seed + kPrimes[0] + kPrimes[1], seed + kPrimes[1], seed, seed - kPrimes[0]};
    while (end - cursor >= 32) {
      for (uint64_t& lane : lanes) lane = absorb(lane, take<uint64_t>(cursor));
    }
    sum = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
          std::rotl(lanes[3], 18);
    for (const uint64_t lane : lanes) sum = (sum ^ absorb(0, lane)) * kPrimes[0] + kPrimes[3];
  }
  sum += static_cast<uint64_t>(bytes);
  while (end - cursor >= 8)
    sum = std::rotl(sum ^ absorb(0, take<uint64_t>(cursor)), 27) * kPrimes[0] + kPrimes[3];
  if (end - cursor >= 4)
    sum = std::rotl(sum ^ take<std::uint32_t>(cursor) * kPrimes[0], 23) * kPrimes[1] + kPrimes[2];
  while (cursor < end)
    sum = std::rotl(sum ^ take<std::uint8_t>(cursor) * kPrimes[4], 11) * kPrimes[0];
  sum = (sum ^ sum >> 33U) * kPrimes[1];
  sum = (sum ^ sum >> 29U) * kPrimes[2];
  return sum ^ sum >> 32U;
}

uint64_t checksum(const File& file, std::int64_t offset, std::int64_t bytes, uint64_t seed) {
  constexpr std::int64_t kPiece = 1024 * 1024;
  std::vector<char> piece(static_cast<std::size_t>(std::min(bytes, kPiece)));
  for (std::int64_t done = 0; done < bytes; done += kPiece) {
    const std::int64_t count = std::min(kPiece, bytes - done);
    file.read(offset + done, piece.data(), count);
    seed = checksum(piece.data(), count, seed);
  }
  return seed;
}

std::string hex(uint64_t value) { return cat(std::hex, std::setw(16), std::setfill('0'), value); }

}  // namespace trimtab
