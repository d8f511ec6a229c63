#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "core/random.h"
#include "runtime/streams.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

class AdversarialStreams final : public Streams {
 public:
  AdversarialStreams(std::uint64_t seed, Runner runner) : seed_(seed), runner_(std::move(runner)) {}

  void launch(const Op& op, bool /*on_host*/) override { give(op.stream, {&op, {}}); }

  void record(Stream stream, int event) override {
    events_[event] = {stream, queue(stream).done + queue(stream).entries.size()};
  }

  void wait(Stream stream, int event) override { give(stream, {nullptr, events_.at(event)}); }

  void synchronize() override {
    const RandomKey key(seed_, RandomUse::Shuffle);
    for (int64_t turn = 0; !queue(Stream::Compute).entries.empty(); ++turn) {
      // Each run of 64 turns has one favourite, which goes as far ahead as it can.
      const auto favourite = static_cast<Stream>(key.with(turn / 64).bits() % kStreams);
      const bool moved = seed_ == 1 ? step(Stream::Copy) || step(Stream::Communication)
                                    : seed_ > 1 && step(favourite);
      if (!moved) step_towards(Stream::Compute);
    }
  }

 private:
  struct Point {
    Stream stream = Stream::Compute;
    std::size_t entries = 0;
  };
  /// An op, or else a wait for a point of another stream.
  struct Entry {
    const Op* op;
    Point awaited;
  };
  struct Queue {
    std::deque<Entry> entries;
    std::size_t done = 0;
  };

  Queue& queue(Stream stream) { return queues_[index_of(stream)]; }
  void give(Stream stream, const Entry& entry) { queue(stream).entries.push_back(entry); }

  /// Runs the stream's next entry, if it has one that is not held back.
  bool step(Stream stream) {
    Queue& own = queue(stream);
    if (own.entries.empty()) return false;
    const auto [op, awaited] = own.entries.front();
    if (queue(awaited.stream).done < awaited.entries) return false;
    own.entries.pop_front();
    ++own.done;
    if (op != nullptr) runner_(*op, nullptr);
    return true;
  }

  /// The same, or else an entry of the stream that holds it back.
  void step_towards(Stream stream) {
    for (std::size_t hops = 0; !step(stream); ++hops) {
      if (hops == kStreams) throw InvalidProgram("the streams wait for each other");
      stream = queue(stream).entries.front().awaited.stream;
    }
  }

  std::uint64_t seed_;
  Runner runner_;
  std::array<Queue, kStreams> queues_;
  std::map<int, Point> events_;
};

}  // namespace

std::unique_ptr<Streams> adversarial_streams(std::uint64_t seed, Streams::Runner runner) {
  return std::make_unique<AdversarialStreams>(seed, std::move(runner));
}

}  // namespace trimtab
