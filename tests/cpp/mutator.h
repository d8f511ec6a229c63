#pragma once

// Seeded changes to bytes, to JSON and to safetensors files. Most leave the JSON well formed.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace trimtab {

class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t times) { return below(times) == 0; }
  template <class Items>
  const auto& pick(const Items& items) {
    return items[below(std::size(items))];
  }

  void bytes(std::string& text) {
    const std::size_t at = below(text.size() + 1);
    if (one_in(4)) {
      text.resize(one_in(4) ? below(12) : at);
    } else if (one_in(4)) {
      text.erase(at, 1 + below(16));
    } else if (at == text.size() || one_in(4)) {
      const auto byte = static_cast<char>(below(256));
      text.insert(at, 1 + below(16), byte);
    } else {
      text[at] = static_cast<char>(static_cast<unsigned char>(text[at]) ^ (1U << below(8)));
    }
  }

  void json(std::string& text) {
    const std::size_t kind = below(12);
    if (kind < 4) {
      replace(text, numbers(text), [&](const std::string& old) { return number(old); });
    } else if (kind < 6) {
      replace(text, strings(text), [&](const std::string&) {
        return one_in(2) ? any(text, strings(text)) : '"' + std::string(pick(kNames)) + '"';
      });
    } else if (kind < 8) {
      replace(text, values(text), [&](const std::string&) {
        return one_in(2) ? any(text, values(text)) : std::string(pick(kValues));
      });
    } else if (kind == 8) {
      replace(text, values(text), [&](const std::string& old) { return nested(old); });
    } else if (kind < 11) {  // an item or a member is dropped or repeated
      replace(text, items(text),
              [&](const std::string& old) { return one_in(2) ? "" : old + old; });
    } else {
      bytes(text);
    }
  }

  void safetensors(std::string& file) {
    std::uint64_t length = 0;
    if (file.size() >= sizeof length) std::memcpy(&length, file.data(), sizeof length);
    if (length == 0 || length > file.size() - sizeof length || one_in(5)) {
      bytes(file);
      return;
    }
    std::string header = file.substr(sizeof length, length);
    json(header);
    file.replace(sizeof length, length, header);
    length = one_in(20) ? std::strtoull(number(std::to_string(length)).c_str(), nullptr, 10)
                        : header.size();
    std::memcpy(file.data(), &length, sizeof length);
  }

 private:
  struct Span {
    std::size_t begin;
    std::size_t end;
  };
  using Spans = std::vector<Span>;

  static constexpr std::string_view kNames[] = {
      "",         ".",   "..",   "/",   "@",   "@0",           "x@-1",          "\\u0000",
      "\\ud800",  "F32", "BF16", "F16", "I64", "__metadata__", "manifest.json", "weights/x@0",
      "checksums"};
  static constexpr std::string_view kValues[] = {"null",
                                                 "true",
                                                 "0",
                                                 "-1",
                                                 "-0",
                                                 "0.5",
                                                 "1e308",
                                                 "1e999",
                                                 "18446744073709551616",
                                                 "\"\"",
                                                 "{}",
                                                 "[]",
                                                 "[0]",
                                                 "[0,0]",
                                                 "[[]]",
                                                 "[{}]",
                                                 "[4294967296,4294967296]"};

  /// One near the old number, or near a limit of a reader or of an integer type.
  std::string number(const std::string& old) {
    constexpr unsigned kPowers[] = {0, 1, 2, 16, 24, 26, 31, 32, 48, 60, 61, 62, 63};
    constexpr std::int64_t kSteps[] = {-4, -1, 0, 0, 1, 4};
    const std::uint64_t near =
        one_in(2) ? std::strtoull(old.c_str(), nullptr, 10) : std::uint64_t{1} << pick(kPowers);
    return std::to_string(near + static_cast<std::uint64_t>(pick(kSteps)));
  }

  /// At times deep enough to overflow the stack of anything that recurses.
  std::string nested(const std::string& value) {
    const std::size_t depth = one_in(20) ? 100'000 : 1 + below(3);
    const bool lists = one_in(2);
    std::string text;
    for (std::size_t level = 0; level < depth; ++level) text += lists ? "[" : R"({"":)";
    return text + value + std::string(depth, lists ? ']' : '}');
  }

  std::string any(const std::string& text, const Spans& spans) {
    const auto [begin, end] = pick(spans);
    return text.substr(begin, end - begin);
  }

  template <class Change>
  void replace(std::string& text, const Spans& spans, const Change& change) {
    if (spans.empty()) return;
    const auto [begin, end] = pick(spans);
    text.replace(begin, end - begin, change(text.substr(begin, end - begin)));
  }

  /// Also those inside names, such as the first element of a piece.
  static Spans numbers(const std::string& text) {
    Spans spans;
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (text[at] < '0' || text[at] > '9') continue;
      if (spans.empty() || spans.back().end != at) spans.push_back({at, at});
      ++spans.back().end;
    }
    return spans;
  }

  static Spans strings(const std::string& text) {
    Spans spans;
    for (std::size_t begin = text.find('"'); begin != std::string::npos;) {
      const std::size_t last = text.find('"', begin + 1);
      if (last == std::string::npos) break;
      spans.push_back({begin, last + 1});
      begin = text.find('"', last + 1);
    }
    return spans;
  }

  /// What lies between the commas and brackets of each list and object.
  static Spans parts(const std::string& text) {
    Spans spans;
    std::vector<std::size_t> open;
    for (std::size_t at = 0; at < text.size(); ++at) {
      const char letter = text[at];
      if (!open.empty() && (letter == ',' || letter == ']' || letter == '}')) {
        spans.push_back({open.back(), at});
        open.pop_back();
      }
      if (letter == ',' || letter == '[' || letter == '{') open.push_back(at + 1);
    }
    return spans;
  }

  /// The parts that a comma follows, with it.
  static Spans items(const std::string& text) {
    Spans spans;
    for (const auto& [begin, end] : parts(text)) {
      if (text[end] == ',') spans.push_back({begin, end + 1});
    }
    return spans;
  }

  /// The parts without their keys.
  static Spans values(const std::string& text) {
    Spans spans = parts(text);
    for (auto& [begin, end] : spans) {
      const std::size_t at = text.find_first_of(":,[]{}", begin);
      if (at < end && text[at] == ':') begin = at + 1;
    }
    return spans;
  }

  std::mt19937_64 random_;
};

}  // namespace trimtab
