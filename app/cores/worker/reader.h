// Reads MessagePack that a borrower has written. Every read is checked against the end of the bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

// Thrown before anything has been changed, for whatever the core leaves to Python. Python then does it, or says why not.
struct Unusual {};

inline void require(bool condition) {
  if (!condition) throw Unusual();
}

struct Value {
  enum Kind { NIL, BOOL, INT, REAL, TEXT, BYTES, OTHER, ARRAY, MAP } kind = NIL;
  int64_t integer = 0;  // or the number of items, where a map has two for each entry
  double real = 0;
  std::string_view text;

  int64_t as(Kind wanted) const { return require(kind == wanted), integer; }
};

class Reader {
 public:
  const uint8_t* at;

  Reader(const char* data, size_t size) : at(reinterpret_cast<const uint8_t*>(data)), end_(at + size) {}

  // Of an array or a map, this reads only the head.
  Value next() {
    unsigned tag = take(1);
    if (tag < 0x80 || tag >= 0xe0) return {Value::INT, int8_t(tag)};
    if (tag < 0x90) return items(Value::MAP, 2 * (tag & 15));
    if (tag < 0xa0) return items(Value::ARRAY, tag & 15);
    if (tag < 0xc0) return bytes(Value::TEXT, tag & 31);
    switch (tag) {
      case 0xc0: return {};
      case 0xc2: case 0xc3: return {Value::BOOL, tag & 1};
      case 0xc4: case 0xc5: case 0xc6: return bytes(Value::BYTES, take(1 << (tag - 0xc4)));
      case 0xca: return take(4), Value{Value::OTHER};
      case 0xcb: return real(take(8));
      case 0xcc: case 0xcd: case 0xce: case 0xcf: {
        auto value = int64_t(take(1 << (tag - 0xcc)));
        return {value >= 0 ? Value::INT : Value::OTHER, value};
      }
      case 0xd0: case 0xd1: case 0xd2: case 0xd3: {
        int unused = 64 - (8 << (tag - 0xd0));
        return {Value::INT, int64_t(take(1 << (tag - 0xd0)) << unused) >> unused};
      }
      case 0xd9: case 0xda: case 0xdb: return bytes(Value::TEXT, take(1 << (tag - 0xd9)));
      case 0xdc: case 0xdd: return items(Value::ARRAY, take(2 << (tag - 0xdc)));
      case 0xde: case 0xdf: return items(Value::MAP, 2 * take(2 << (tag - 0xde)));
    }
    throw Unusual();
  }

  int64_t integer() { return next().as(Value::INT); }
  int64_t array() { return next().as(Value::ARRAY); }

  void integers(std::vector<int64_t>& into) {
    into.clear();
    for (int64_t count = array(); count--;) into.push_back(integer());
  }

  // Go past one whole value, or to the end if it is damaged or of a kind that no command needs.
  void skip() try {
    for (int64_t left = 1; left--;)
      if (Value value = next(); value.kind >= Value::ARRAY) left += value.integer;
  } catch (Unusual) {
    at = end_;
  }

 private:
  const uint8_t* end_;

  uint64_t take(int count) {
    require(end_ - at >= count);
    uint64_t value = 0;
    while (count--) value = value << 8 | *at++;
    return value;
  }

  Value items(Value::Kind kind, uint64_t count) { return require(count <= uint64_t(end_ - at)), Value{kind, int64_t(count)}; }

  Value bytes(Value::Kind kind, uint64_t size) {
    require(size <= uint64_t(end_ - at));
    return at += size, Value{kind, 0, 0, {reinterpret_cast<const char*>(at - size), size}};
  }

  static Value real(uint64_t bits) {
    Value value{Value::REAL};
    return std::memcpy(&value.real, &bits, sizeof bits), value;
  }
};

// A whole value, for templates.
struct Tree : Value {
  std::vector<Tree> items;

  explicit Tree(Reader& reader, int depth = 0) : Value(reader.next()) {
    require(depth < 32);
    for (int64_t left = kind >= ARRAY ? integer : 0; left--;) items.emplace_back(reader, depth + 1);
  }

  const Tree& operator[](size_t at) const { return require(at < items.size()), items[at]; }

  std::vector<int64_t> counts() const {
    std::vector<int64_t> found;
    for (auto& item : (as(ARRAY), items)) found.push_back(item.as(INT)), require(found.back() >= 0);
    return found;
  }
};
