"""The hashes behind buckets, new rows and rounding. Stored data needs them unchanged."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import WIDTH, repeat
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import BUCKET_BITS


@helper
def mix64(value: Any) -> Any:
    """SplitMix64's output for the state `value`: a bijection of 64-bit words."""
    z = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@parallel(grain=16384)
def hash_keys(_: int, start: int, stop: int, keys: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(start, stop):
        hashes[i] = mix64(keys[i])


@parallel(grain=16384)
def find_buckets(_: int, start: int, stop: int, keys: np.ndarray, buckets: np.ndarray) -> None:
    for i in range(start, stop):
        buckets[i] = mix64(keys[i]) >> np.uint64(64 - BUCKET_BITS)


@parallel(grain=256)
def cross_columns(
    _: int, start: int, stop: int, ids: np.ndarray, columns: np.ndarray, keys: np.ndarray
) -> None:
    for row in range(start, stop):
        for place in range(len(columns)):
            own, hashed = np.uint64(columns[place, 0]), columns[place, 1]
            mask = np.int64(mix64(ids[row, hashed])) if hashed >= 0 else 0
            keys[row, place] = ids[row, own] ^ mask


@helper
def row_state(seed: Any, key: int) -> Any:
    return mix64(mix64(key) ^ seed)


def emit_random_words(builder: Any, state: Any, start: Any, width: int = WIDTH) -> Any:
    """32 random bits for each of the elements `start` to `start + width` of a row."""
    vector = ir.VectorType(ir.IntType(32), width)

    def words(value: int) -> Any:
        return vector([value] * width)

    def scramble(x: Any, shift: int, factor: int) -> Any:
        return builder.mul(builder.xor(x, builder.lshr(x, words(shift))), words(factor))

    low, high, first = (
        repeat(builder, builder.trunc(value, vector.element), width)
        for value in (state, builder.lshr(state, state.type(32)), start)
    )
    numbers = builder.add(first, vector(list(range(width))))
    x = builder.add(low, builder.mul(numbers, words(0x9E3779B9)))
    x = builder.xor(scramble(x, 16, 0x85EBCA6B), high)
    return scramble(scramble(x, 13, 0xC2B2AE35), 16, 0x85EBCA6B)


@intrinsic
def random_24_bits(typing_context: Any, like: Any, state: Any, start: Any) -> Any:
    """A vector as wide as `like` of whole numbers below 2**24, which a float32 holds exactly."""

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        words = emit_random_words(builder, values[1], values[2], like.width)
        return builder.sitofp(builder.lshr(words, words.type([8] * like.width)), values[0].type)

    return like(like, types.uint64, types.int64), generate
