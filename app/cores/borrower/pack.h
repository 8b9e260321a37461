// Writes MessagePack in its shortest form, byte for byte as msgspec does.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

namespace pack {

inline void tagged(std::string& out, int tag, uint64_t value, int bytes) {
  char buffer[9] = {char(tag)};
  for (int at = bytes; at; --at, value >>= 8) buffer[at] = char(value);
  out.append(buffer, 1 + bytes);
}

inline void integer(std::string& out, int64_t value) {
  if (value >= -32 && value < 128) return out.push_back(char(value));
  uint64_t magnitude = value < 0 ? uint64_t(~value) << 1 : value;
  int width = magnitude >> 32 ? 3 : magnitude >> 16 ? 2 : magnitude >> 8 ? 1 : 0;
  tagged(out, (value < 0 ? 0xd0 : 0xcc) + width, value, 1 << width);
}

inline void real(std::string& out, double value) {
  uint64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  tagged(out, 0xcb, bits, 8);
}

inline void boolean(std::string& out, bool value) { out.push_back(char(0xc2 + value)); }

inline void array(std::string& out, size_t count) {
  if (count < 16) return out.push_back(char(0x90 + count));
  count < 65536 ? tagged(out, 0xdc, count, 2) : tagged(out, 0xdd, count, 4);
}

}  // namespace pack
