// What every file uses. NVRTC sees no toolkit header, so nothing else is included.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = ~0u;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Indices and strides are 32-bit and their product 64-bit, which is a single instruction.
template <class T> DEVICE T* advance(T* base, u32 index, u32 stride) { return base + (u64)index * stride; }

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <bool CONDITION, class IfTrue, class IfFalse> struct Choice { using Type = IfTrue; };
template <class IfTrue, class IfFalse> struct Choice<false, IfTrue, IfFalse> { using Type = IfFalse; };
template <bool CONDITION, class IfTrue, class IfFalse>
using Conditional = typename Choice<CONDITION, IfTrue, IfFalse>::Type;

// compute-sanitizer does not follow every form of synchronization. These macros select slower forms that it does.
#ifndef FOR_RACECHECK
#define FOR_RACECHECK false
#endif
#ifndef FOR_SYNCCHECK
#define FOR_SYNCCHECK false
#endif
