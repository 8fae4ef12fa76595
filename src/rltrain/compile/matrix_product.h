// The matrix product of linked graphs, with every size known when it is built.
//
// At these sizes a BLAS spends much of a call on choosing a kernel and copying both operands, and MKL leaves AVX-512
// unused on AMD's processors. Each entry is summed in a fixed order, so results do not depend on the thread count.

#include <algorithm>
#include <ATen/cpu/vec/vec.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

namespace product {

using Vector = at::vec::Vectorized<float>;
constexpr long LANES = Vector::size();
// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr long TILE_ROWS = 6;
constexpr long PANEL_WIDTH = (LANES == 16 ? 4 : 2) * LANES;
// A panel of the right operand stays in the nearest caches.
constexpr long PANEL_DEPTH = 256;

// The strides between rows, between columns, and between the matrices of a batch.
template <long Down, long Across, long Next>
struct Strides {
    static constexpr long down = Down, across = Across, next = Next;
};

// Copies [depth, Width] into contiguous rows, padded with zeros to whole vectors.
template <long Width, long Padded, class Right>
void pack(const float* right, long depth, float* panel) {
    if constexpr (Width != Padded) std::fill_n(panel, depth * Padded, 0.f);
    long turned = 0;
    if constexpr (Right::down == 1 && Width == Padded)
        for (; turned + LANES <= depth; turned += LANES)
            for (long column = 0; column < Width; column += LANES)
                at::vec::transpose_mxn<float, LANES, LANES>(
                    right + turned + column * Right::across, Right::across, panel + turned * Padded + column, Padded);
    for (long row = turned; row < depth; row++) {
        const float* source = right + row * Right::down;
        if constexpr (Right::across == 1 && Width == Padded)
            for (long column = 0; column < Width; column += LANES)
                Vector::loadu(source + column).store(panel + row * Padded + column);
        else
            for (long column = 0; column < Width; column++) panel[row * Padded + column] = source[column * Right::across];
    }
}

template <long Rows, long Width, class Left, class Out>
__attribute__((noinline)) void tile(const float* left, const float* panel, long depth, float* out, bool adds) {
    constexpr long VECTORS = (Width + LANES - 1) / LANES;
    Vector sums[Rows][VECTORS];
    _Pragma("GCC unroll 24") for (long each = 0; each < Rows * VECTORS; each++)
        sums[each / VECTORS][each % VECTORS] = Vector(0.f);
    for (long inner = 0; inner < depth; inner++)
        _Pragma("GCC unroll 24") for (long each = 0; each < Rows * VECTORS; each++) {
            const long row = each / VECTORS, vector = each % VECTORS;
            const Vector factor(left[row * Left::down + inner * Left::across]);
            const Vector values = Vector::loadu(panel + (inner * VECTORS + vector) * LANES);
            sums[row][vector] = at::vec::fmadd(factor, values, sums[row][vector]);
        }
    _Pragma("GCC unroll 24") for (long each = 0; each < Rows * VECTORS; each++) {
        const long row = each / VECTORS, vector = each % VECTORS;
        const long count = std::min(LANES, Width - vector * LANES);
        float* place = out + row * Out::down + vector * LANES;
        (adds ? sums[row][vector] + Vector::loadu(place, count) : sums[row][vector]).store(place, count);
    }
}

// Computes rows `first` to `last` of `Width` columns of the result. `first` must be the top row of a tile.
template <long Rows, long Inner, long Width, class Left, class Right, class Out>
void columns(const float* left, const float* right, float* out, long first, long last) {
    constexpr long PADDED = (Width + LANES - 1) / LANES * LANES;
    alignas(64) float panel[std::min(Inner, PANEL_DEPTH) * PADDED];
    for (long inner = 0; inner < Inner; inner += PANEL_DEPTH) {
        const long depth = std::min(PANEL_DEPTH, Inner - inner);
        pack<Width, PADDED, Right>(right + inner * Right::down, depth, panel);
        for (long row = first; row < last; row += TILE_ROWS) {
            const float* factors = left + row * Left::down + inner * Left::across;
            if (row + TILE_ROWS <= Rows)
                tile<TILE_ROWS, Width, Left, Out>(factors, panel, depth, out + row * Out::down, inner);
            else if constexpr (Rows % TILE_ROWS)
                tile<Rows % TILE_ROWS, Width, Left, Out>(factors, panel, depth, out + row * Out::down, inner);
        }
    }
}

// out [Count, Rows, Columns] = left [Count, Rows, Inner] × right [Count, Inner, Columns]
template <long Threads, long Count, long Rows, long Inner, long Columns, class Left, class Right, class Out>
void multiply(const float* left, const float* right, float* out, bool in_parallel) {
    constexpr long PANELS = (Columns + PANEL_WIDTH - 1) / PANEL_WIDTH;
    // Threads split the rows only where they cannot split the panels, since each band of rows repacks its panel.
    constexpr long BANDS = Count * PANELS % Threads ? Threads : 1;
    constexpr long BAND_ROWS = (Rows + BANDS * TILE_ROWS - 1) / (BANDS * TILE_ROWS) * TILE_ROWS;
    const auto work = [&](long task) {
        const long matrix = task / (BANDS * PANELS), column = task % PANELS * PANEL_WIDTH;
        const long first = task / PANELS % BANDS * BAND_ROWS, last = std::min(Rows, first + BAND_ROWS);
        const float* a = left + matrix * Left::next;
        const float* b = right + matrix * Right::next + column * Right::across;
        float* c = out + matrix * Out::next + column;
        if constexpr (Columns >= PANEL_WIDTH)
            if (column + PANEL_WIDTH <= Columns)
                return columns<Rows, Inner, PANEL_WIDTH, Left, Right, Out>(a, b, c, first, last);
        if constexpr (Columns % PANEL_WIDTH)
            columns<Rows, Inner, Columns % PANEL_WIDTH, Left, Right, Out>(a, b, c, first, last);
    };
    if (Threads == 1 || !in_parallel) {
        for (long task = 0; task < Count * BANDS * PANELS; task++) work(task);
    } else {
#pragma omp parallel for num_threads(Threads)
        for (long task = 0; task < Count * BANDS * PANELS; task++) work(task);
    }
}

// A tensor that views a batch of bfloat16 matrices, through torch's stable C interface.
template <long Count, long Rows, long Columns, class Layout>
struct View {
    AtenTensorHandle handle;
    View(char* data) {
        const int64_t sizes[] = {Count, Rows, Columns};
        const int64_t strides[] = {Count > 1 ? Layout::next : Rows * Columns, Layout::down, Layout::across};
        aoti_torch_create_tensor_from_blob(
            data, 3, sizes, strides, 0, aoti_torch_dtype_bfloat16(), aoti_torch_device_type_cpu(), 0, &handle);
    }
    ~View() { aoti_torch_delete_tensor_object(handle); }
};

// torch multiplies these with oneDNN, which uses whatever bfloat16 instructions the processor has.
template <long Count, long Rows, long Inner, long Columns, class Left, class Right, class Out>
void multiply_bfloat16(char* left, char* right, char* out) {
    const View<Count, Rows, Inner, Left> a(left);
    const View<Count, Inner, Columns, Right> b(right);
    const View<Count, Rows, Columns, Out> c(out);
    if (aoti_torch_cpu_bmm_out(c.handle, a.handle, b.handle)) throw std::runtime_error("a matrix product failed");
}

}  // namespace product
