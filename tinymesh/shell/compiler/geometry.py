"""The choice of tile size and thread count for a kernel, and of the `Backend` that implements it."""

import functools

from attrs import frozen

from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.block_backend import BlockBackend
from tinymesh.shell.compiler.cpu_backend import CpuBackend
from tinymesh.shell.compiler.fusion_passes import fuse_biases, fuse_sigmoids
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import FLOAT_BYTES, WARP_SIZE, KernelBuilder, round_up
from tinymesh.shell.compiler.scheduling import Schedule
from tinymesh.shell.compiler.tiles import CHUNK_SIZE, MAX_SPAN

BLOCK_ROW_LAYOUTS = ((32, 36), (16, 20), (8, 12), (8, 8), (4, 4))
"""`(lane count, row stride)` in order of preference. Padding a row by four floats avoids bank conflicts."""

MIN_TILE_COUNT = 256
"""A tile gets more lanes only if there are still this many tiles, about two for each multiprocessor."""

MIN_THREAD_COUNT = 64
MAX_THREAD_COUNT = 256
DOT_OUTPUTS_PER_THREAD = 16


@frozen
class TileGeometry:
    """A worker has `thread_count` threads, and tiles with rows of `lane_count` floats, `row_stride` floats apart."""

    lane_count: int
    row_stride: int
    thread_count: int = 1

    def count_tiles(self, item_count: int) -> int:
        """Return the number of tiles that `item_count` samples or sequences fill."""
        return -(-item_count // self.lane_count)

    def create_backend(self, builder: KernelBuilder) -> Backend:
        """Return the backend for `builder`, whose integers must have been declared with `thread_count`."""
        if self.thread_count == 1:
            return CpuBackend(builder, self.lane_count)
        return BlockBackend(builder, self.lane_count, self.row_stride)


def choose_cpu_geometry(vector_width: int, *, training: bool) -> TileGeometry:
    """Return the geometry for SIMD vectors of `vector_width`. Training amortizes horizontal sums over more lanes."""
    lane_count = CHUNK_SIZE if training else MAX_SPAN * vector_width
    return TileGeometry(lane_count, lane_count)


def choose_block_geometry(graph: Graph, item_count: int, shared_memory_bytes: int) -> TileGeometry:
    """Return the widest geometry that fills a GPU with `item_count` items and fits `graph` in shared memory."""
    max_row_stride = shared_memory_bytes // FLOAT_BYTES // count_tile_rows(graph)
    lane_count, row_stride = next(
        (
            (lane_count, row_stride)
            for lane_count, row_stride in BLOCK_ROW_LAYOUTS
            if lane_count * MIN_TILE_COUNT <= item_count and row_stride <= max_row_stride
        ),
        BLOCK_ROW_LAYOUTS[-1],
    )
    max_dot_size = max((node.size for node in graph.nodes if node.op == "dot"), default=0)
    thread_count = round_up(max_dot_size * lane_count // DOT_OUTPUTS_PER_THREAD, WARP_SIZE)
    return TileGeometry(lane_count, row_stride, min(max(thread_count, MIN_THREAD_COUNT), MAX_THREAD_COUNT))


@functools.lru_cache(256)
def count_tile_rows(graph: Graph) -> int:
    """Return the number of tile rows that lowering `graph` needs."""
    weight_offsets = dict.fromkeys([*graph.get_source_sizes("weight"), *graph.gradients], 0)
    return Schedule(fuse_sigmoids(fuse_biases(graph)), weight_offsets).row_count
