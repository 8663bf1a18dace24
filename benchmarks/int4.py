"""Times int4_gemm beside torch's int8 and float16 products, and Int4Linear beside the bfloat16 layer."""

from benchmarks.command import main

if __name__ == "__main__":
    main("int4", "python -m benchmarks.int4", __doc__)
