#!/usr/bin/env bash
# avx2.sh COMMAND...
# Runs the command with Numba, NumPy, torch, OpenBLAS and the JVM held to AVX2. onnxruntime has no
# such setting, so it keeps all that the processor has.
export NUMBA_CPU_NAME=haswell
export NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt,+lzcnt,+sse4.2,+64bit
export NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR"
export ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
export FBGEMM_ENABLE_INSTRUCTIONS=AVX2 OPENBLAS_CORETYPE=Haswell JDK_JAVA_OPTIONS=-XX:UseAVX=2
exec "$@"
