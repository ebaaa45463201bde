using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
enum class bf16 : u16 {};  // bits only: all arithmetic is in float
enum class f16 : u16 {};
using i8 = signed char;
using u8 = unsigned char;
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};
enum class e8m0 : u8 {};
enum class e2m1 : u8 {};  // this and the rest lie several to a word
enum class i4 : u8 {};
enum class u4 : u8 {};
enum class u2 : u8 {};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <bool FIRST, class A, class B> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };

// Elements in global memory, of which only the first `count` may be read.
template <class T> struct Source { const T* at; int count; };
