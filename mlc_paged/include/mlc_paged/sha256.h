// SHA-256, after which a library's file is named. Private: include <mlc_paged.h>.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>

namespace mlc_paged::detail {

// The first 12 hexadecimal digits.
inline std::string digest(std::string data) {
  // The constants are the fractions of the first primes' square and cube roots.
  std::array<uint32_t, 8> hash{};
  std::array<uint32_t, 64> constants{}, w{};
  auto fraction = [](double root) { return uint32_t(std::ldexp(root - std::floor(root), 32)); };
  for (int number = 2, found = 0; found < 64; ++number) {
    int divisor = 2;
    while (number % divisor) ++divisor;
    if (divisor < number) continue;
    if (found < 8) hash[found] = fraction(std::sqrt(number));
    constants[found++] = fraction(std::cbrt(number));
  }

  const uint64_t bits = 8 * uint64_t(data.size());
  data += '\x80';
  data.append((120 - data.size() % 64) % 64, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) data += char(bits >> shift);

  auto rotate = [](uint32_t x, int by) { return x >> by | x << (32 - by); };
  for (size_t next = 0; next < data.size();) {
    std::array<uint32_t, 8> state = hash;
    for (int i = 0; i < 64; ++i) {
      if (i < 16) {
        for (int byte = 0; byte < 4; ++byte) w[i] = w[i] << 8 | uint8_t(data[next++]);
      } else {
        const uint32_t x = w[i - 15], y = w[i - 2];
        w[i] = w[i - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[i - 7] +
               (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
      }
      const auto [a, b, c, d, e, f, g, h] = state;
      const uint32_t s = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                         constants[i] + w[i];
      const uint32_t t = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
      state = {s + t, a, b, c, d + s, e, f, g};
    }
    for (int i = 0; i < 8; ++i) hash[i] += state[i];
  }
  char text[13];
  std::snprintf(text, sizeof text, "%08x%04x", hash[0], hash[1] >> 16);
  return text;
}

}  // namespace mlc_paged::detail
