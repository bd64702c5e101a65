/* For hand-vectorised products. */

#if defined(__AVX512F__)
#define WIDEST 64
#elif defined(__AVX__)
#define WIDEST 32
#else
#define WIDEST 16
#endif

/* Vectors have no fma(), so the functions that multiply them are contracted. */
#ifdef __clang__
#define CONTRACTED
#define CONTRACT_HERE _Pragma("STDC FP_CONTRACT ON")
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#define CONTRACT_HERE
#endif
