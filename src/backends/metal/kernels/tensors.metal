// Finding, loading and storing the elements of tensors. A dtype is a run-time value, the same in
// all threads, which keeps the kernels few and their compilation at first use short.
namespace logitkit {
namespace msl {

inline bool is_given(constant Place& place) { return place.slot >= 0; }

template <class T>
inline device T* address_of(thread const Thread& t, constant Place& place) {
  return reinterpret_cast<device T*>(t.buffers[place.slot] + place.offset);
}

// Apple's GPUs divide 64-bit integers in software, many times more slowly than 32-bit ones.
inline int64_t quotient(int64_t a, int64_t b) {
  if ((a | b) >> 32 != 0) return a / b;
  return static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
}

struct Offsets {
  int64_t of[kMostOperands];
};

// The compiler drops the work for the operands that a caller does not read.
inline Offsets offsets_at(constant Walk& walk, int64_t index) {
  Offsets at = {};
  for (int axis = static_cast<int>(walk.rank) - 1; axis >= 0; --axis) {
    const int64_t outer = axis == 0 ? 0 : quotient(index, walk.shape[axis]);
    const int64_t within = index - outer * walk.shape[axis];
    for (int i = 0; i < kMostOperands; ++i) at.of[i] += within * walk.strides[axis][i];
    index = outer;
  }
  return at;
}

template <class T>
inline T load_as(device const char* data, int64_t offset) {
  return reinterpret_cast<device const T*>(data)[offset];
}

// A uint64 keeps its bits.
inline int64_t load_integer(thread const Thread& t, constant Operand& tensor, int64_t offset) {
  device const char* data = address_of<char>(t, tensor.data);
  switch (tensor.dtype) {
    case kInt8:
      return load_as<int8_t>(data, offset);
    case kUInt8:
      return load_as<uint8_t>(data, offset);
    case kInt16:
      return load_as<int16_t>(data, offset);
    case kUInt16:
      return load_as<uint16_t>(data, offset);
    case kInt32:
      return load_as<int32_t>(data, offset);
    case kUInt32:
      return load_as<uint32_t>(data, offset);
    default:
      return load_as<int64_t>(data, offset);
  }
}

// Both half types are stored as their bits, since bfloat needs macOS 14.
inline float widen(int dtype, uint16_t bits) {
  if (dtype == kBFloat16) return as_type<float>(static_cast<uint32_t>(bits) << 16);
  return static_cast<float>(as_type<half>(bits));
}

inline uint16_t narrow(int dtype, float value) {
  if (dtype == kFloat16) return as_type<uint16_t>(static_cast<half>(value));
  return is_nan(value) ? static_cast<uint16_t>(0x7FC0) : nearest_bfloat16(bits_of(value));
}

// `size` floats of a tensor, `stride` elements apart.
struct Run {
  device char* data;
  int64_t stride;
  int64_t size;
  int dtype;
};

// A run of an operand that is absent has no elements.
inline Run run_of(thread const Thread& t, constant Operand& tensor, int64_t offset, int64_t size) {
  if (!is_given(tensor.data)) return Run{t.buffers[0], 0, 0, kFloat32};
  const int dtype = static_cast<int>(tensor.dtype);
  return Run{address_of<char>(t, tensor.data) + offset * (dtype == kFloat32 ? 4 : 2), tensor.stride,
             size, dtype};
}

inline float load(Run run, int64_t i) {
  if (run.dtype == kFloat32) return load_as<float>(run.data, i * run.stride);
  return widen(run.dtype, load_as<uint16_t>(run.data, i * run.stride));
}

inline void store(Run run, int64_t i, float value) {
  if (run.dtype == kFloat32) {
    reinterpret_cast<device float*>(run.data)[i * run.stride] = value;
  } else {
    reinterpret_cast<device uint16_t*>(run.data)[i * run.stride] = narrow(run.dtype, value);
  }
}

inline float load_float(thread const Thread& t, constant Operand& tensor, int64_t offset) {
  return load(run_of(t, tensor, offset, 1), 0);
}

// Does nothing if the operand is absent.
inline void store_float(thread const Thread& t, constant Operand& tensor, int64_t offset,
                        float value) {
  if (is_given(tensor.data)) store(run_of(t, tensor, offset, 1), 0, value);
}

// An integer's sign and magnitude, which hold every int64 and every uint64 exactly.
struct Integer {
  Double sign;
  uint64_t size;
};

inline Integer load_signed(thread const Thread& t, constant Operand& tensor, int64_t offset) {
  const uint64_t bits = static_cast<uint64_t>(load_integer(t, tensor, offset));
  const Double sign = tensor.dtype == kUInt64 ? 0 : sign_of(bits);
  return Integer{sign, sign != 0 ? 0 - bits : bits};
}

inline bool is_float(constant Operand& tensor) { return tensor.dtype >= kFloat16; }

inline Double load_double(thread const Thread& t, constant Operand& tensor, int64_t offset) {
  if (tensor.dtype == kFloat64) return address_of<Double>(t, tensor.data)[offset];
  if (is_float(tensor)) return double_of(load_float(t, tensor, offset));
  const Integer integer = load_signed(t, tensor, offset);
  return make_double(integer.sign, integer.size, 0);
}

inline Double load_number(thread const Thread& t, constant Number& number, int64_t offset) {
  return is_given(number.tensor.data) ? load_double(t, number.tensor, offset) : number.value;
}

struct Pack {
  float of[kPack];
};

// The elements from `first` on, with `padding` past the run's end. The packed vector types need
// only their element's alignment, so a row may start anywhere.
inline Pack load_pack(Run run, int64_t first, float padding) {
  Pack x;
  if (run.stride != 1 || first + kPack > run.size) {
    for (int j = 0; j < kPack; ++j) x.of[j] = first + j < run.size ? load(run, first + j) : padding;
  } else if (run.dtype == kFloat32) {
    device const packed_float4* from =
        reinterpret_cast<device const packed_float4*>(run.data + 4 * first);
    for (int i = 0; i < kPack / 4; ++i) {
      const float4 four = float4(from[i]);
      for (int j = 0; j < 4; ++j) x.of[4 * i + j] = four[j];
    }
  } else {
    device const packed_ushort4* from =
        reinterpret_cast<device const packed_ushort4*>(run.data + 2 * first);
    for (int i = 0; i < kPack / 4; ++i) {
      const ushort4 four = ushort4(from[i]);
      for (int j = 0; j < 4; ++j) x.of[4 * i + j] = widen(run.dtype, four[j]);
    }
  }
  return x;
}

// Stores nothing past the run's end.
inline void store_pack(Run run, int64_t first, Pack x) {
  if (run.stride != 1 || first + kPack > run.size) {
    for (int j = 0; j < kPack; ++j) {
      if (first + j < run.size) store(run, first + j, x.of[j]);
    }
  } else if (run.dtype == kFloat32) {
    device packed_float4* to = reinterpret_cast<device packed_float4*>(run.data + 4 * first);
    for (int i = 0; i < kPack / 4; ++i) {
      float4 four = {};
      for (int j = 0; j < 4; ++j) four[j] = x.of[4 * i + j];
      to[i] = packed_float4(four);
    }
  } else {
    device packed_ushort4* to = reinterpret_cast<device packed_ushort4*>(run.data + 2 * first);
    for (int i = 0; i < kPack / 4; ++i) {
      ushort4 four = {};
      for (int j = 0; j < 4; ++j) four[j] = narrow(run.dtype, x.of[4 * i + j]);
      to[i] = packed_ushort4(four);
    }
  }
}

inline Pack pack_of(float value) {
  Pack x;
  for (int j = 0; j < kPack; ++j) x.of[j] = value;
  return x;
}

template <class Word>
inline void copy_as(device char* to, device const char* from) {
  *reinterpret_cast<device Word*>(to) = *reinterpret_cast<device const Word*>(from);
}

// A word has 1, 2, 4, 8 or 16 bytes, and is aligned to its size.
inline void copy_word(device char* to, device const char* from, int64_t bytes) {
  switch (bytes) {
    case 1:
      return copy_as<uint8_t>(to, from);
    case 2:
      return copy_as<uint16_t>(to, from);
    case 4:
      return copy_as<uint32_t>(to, from);
    case 8:
      return copy_as<uint64_t>(to, from);
    default:
      return copy_as<uint4>(to, from);
  }
}

inline void fill_word(device char* to, int64_t byte, int64_t bytes) {
  const uint64_t pattern = static_cast<uint64_t>(byte) * 0x0101010101010101UL;
  if (bytes == 1) *reinterpret_cast<device uint8_t*>(to) = static_cast<uint8_t>(pattern);
  if (bytes == 2) *reinterpret_cast<device uint16_t*>(to) = static_cast<uint16_t>(pattern);
  if (bytes == 4) *reinterpret_cast<device uint32_t*>(to) = static_cast<uint32_t>(pattern);
  for (int64_t i = 0; i < bytes / 8; ++i) reinterpret_cast<device uint64_t*>(to)[i] = pattern;
}

inline void copy_words(thread const Thread& t, constant CopyWords& args) {
  for (int64_t i = grid_index(t); i < args.walk.count; i += grid_size(t)) {
    const Offsets at = offsets_at(args.walk, i);
    device char* to = address_of<char>(t, args.to) + at.of[0];
    if (is_given(args.from)) {
      copy_word(to, address_of<char>(t, args.from) + at.of[1], args.word_bytes);
    } else {
      fill_word(to, 0, args.word_bytes);
    }
  }
}

}  // namespace msl
}  // namespace logitkit
