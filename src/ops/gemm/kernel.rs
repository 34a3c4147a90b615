//! One thread's matrix product in f32, for AVX2.
//!
//! A block of the left operand stays in the second-level cache, and a panel of the right one in the first. Both are packed
//! in the order in which the innermost loop reads them. A training step multiplies each weight by only a few hundred rows,
//! so waiting for the weight to come from memory would take a tenth of the time. Each tile therefore prefetches some of
//! the next panel.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;

use half::bf16;

/// A tile of the result takes twelve of the sixteen vector registers.
const TILE_ROWS: usize = 4;
pub(super) const TILE_COLUMNS: usize = 24;
const LANES: usize = 8;
/// The most that is packed at once of the inner dim, of the left operand's rows, and of the right one's columns.
const DEPTH: usize = 288;
const BLOCK_ROWS: usize = 256;
const BLOCK_COLUMNS: usize = 64 * TILE_COLUMNS;
const CACHE_LINE: usize = 64;

/// A type that operands come in. They are widened as they are packed.
pub(super) trait Element: Copy {
    fn widen(self) -> f32;

    /// # Safety
    /// The CPU must have AVX2, and eight elements must be readable.
    unsafe fn widen_eight(from: *const Self) -> __m256;
}

impl Element for f32 {
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn widen_eight(from: *const Self) -> __m256 {
        // SAFETY: the caller's promise.
        unsafe { _mm256_loadu_ps(from) }
    }
}

impl Element for bf16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn widen_eight(from: *const Self) -> __m256 {
        // SAFETY: the caller's promise.
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())), 16)) }
    }
}

/// A strided matrix in memory that its maker keeps alive.
#[derive(Clone, Copy)]
pub(super) struct Matrix<T> {
    pub data: *mut T,
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

// SAFETY: it is only an address, and whoever reads or writes through it answers for other threads.
unsafe impl<T> Sync for Matrix<T> {}

impl<T: Copy> Matrix<T> {
    fn at(self, row: usize, column: usize) -> *mut T {
        self.data.wrapping_add(row * self.strides[0] + column * self.strides[1])
    }

    /// At most `shape` elements, from `start` on.
    pub(super) fn block(self, start: [usize; 2], shape: [usize; 2]) -> Self {
        let shape = [0, 1].map(|dim| shape[dim].min(self.shape[dim].saturating_sub(start[dim])));
        Self { data: self.at(start[0], start[1]), shape, ..self }
    }

    fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }
}

/// The number of f32 values that [`multiply`] needs to pack operands of these sizes.
pub(super) fn scratch_length([rows, depth, columns]: [usize; 3]) -> usize {
    // With one block of rows, each panel is used once, and the next takes its place.
    let panels = if rows > BLOCK_ROWS { columns.min(BLOCK_COLUMNS).div_ceil(TILE_COLUMNS) } else { 1 };
    depth.min(DEPTH) * (panels * TILE_COLUMNS + rows.min(BLOCK_ROWS).next_multiple_of(TILE_ROWS))
}

/// Writes or adds `a` times `b` to `out`. Each element's terms are added in an order that only the inner size decides.
///
/// # Safety
/// The shapes must fit and not be empty, and the rows of `out` must be contiguous. Nothing else may use `out` or `scratch`
/// meanwhile, nor write the operands. `scratch` must hold [`scratch_length`] values.
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn multiply<T: Element>(out: Matrix<f32>, a: Matrix<T>, b: Matrix<T>, add: bool, scratch: *mut f32) {
    let ([rows, all_depth], [_, columns]) = (a.shape, b.shape);
    let depth = all_depth.div_ceil(all_depth.div_ceil(DEPTH)).next_multiple_of(LANES).min(all_depth);
    let panel_stride = if rows > BLOCK_ROWS { depth * TILE_COLUMNS } else { 0 };
    let left = scratch.wrapping_add(scratch_length([rows, all_depth, columns]));
    let left = left.wrapping_sub(depth * rows.min(BLOCK_ROWS).next_multiple_of(TILE_ROWS));
    for first_column in (0..columns).step_by(BLOCK_COLUMNS) {
        for start in (0..all_depth).step_by(depth) {
            let b = b.block([start, first_column], [depth, BLOCK_COLUMNS]);
            for first_row in (0..rows).step_by(BLOCK_ROWS) {
                let a = a.block([first_row, start], [BLOCK_ROWS, depth]).transposed();
                let out = out.block([first_row, first_column], [BLOCK_ROWS, BLOCK_COLUMNS]);
                // SAFETY: the caller's promises. The packed panels end before `left`, and that block at the scratch's end.
                unsafe {
                    pack::<T, TILE_ROWS>(a, left);
                    for (index, column) in (0..b.shape[1]).step_by(TILE_COLUMNS).enumerate() {
                        let (right, mut next) = (scratch.add(index * panel_stride), Lines::default());
                        if first_row == 0 {
                            pack::<T, TILE_COLUMNS>(b.block([0, column], [depth, TILE_COLUMNS]), right);
                            next = Lines::of(b.block([0, column + TILE_COLUMNS], [depth, TILE_COLUMNS]));
                        }
                        let lines_per_tile = next.count().div_ceil(a.shape[1].div_ceil(TILE_ROWS));
                        for row in (0..a.shape[1]).step_by(TILE_ROWS) {
                            next.prefetch(lines_per_tile);
                            let out = out.block([row, column], [TILE_ROWS, TILE_COLUMNS]);
                            tile(out, left.add(row * a.shape[0]), right, a.shape[0], add || start > 0);
                        }
                    }
                }
            }
        }
    }
}

/// The cache lines of a matrix that are yet to be prefetched. A run is a row or a column, whichever is contiguous.
#[derive(Default)]
struct Lines {
    address: usize,
    stride: usize,
    runs: usize,
    per_run: usize,
    done_of_run: usize,
}

impl Lines {
    fn of<T: Copy>(matrix: Matrix<T>) -> Self {
        let Matrix { data, shape, strides } = if matrix.strides[1] == 1 { matrix } else { matrix.transposed() };
        let runs = if strides[1] == 1 && shape[1] > 0 { shape[0] } else { 0 };
        let per_run = (data.addr() % CACHE_LINE + shape[1] * size_of::<T>()).div_ceil(CACHE_LINE);
        Self { address: data.addr(), stride: strides[0] * size_of::<T>(), runs, per_run, done_of_run: 0 }
    }

    fn count(&self) -> usize {
        self.runs * self.per_run
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn prefetch(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.runs == 0 {
                return;
            }
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(self.address + self.done_of_run * CACHE_LINE));
            self.done_of_run += 1;
            if self.done_of_run == self.per_run {
                (self.address, self.runs, self.done_of_run) = (self.address + self.stride, self.runs - 1, 0);
            }
        }
    }
}

/// Copies `matrix` as panels of `WIDTH` columns, each row by row. The last panel is filled up with zeros.
///
/// # Safety
/// `matrix` must be readable, and `to` must have room.
#[target_feature(enable = "avx2")]
unsafe fn pack<T: Element, const WIDTH: usize>(matrix: Matrix<T>, to: *mut f32) {
    let [rows, columns] = matrix.shape;
    let place = |row: usize, column: usize| to.wrapping_add((column / WIDTH * rows + row) * WIDTH + column % WIDTH);
    // Vectors copy these rows and columns.
    let (fast_rows, fast_columns) = match matrix.strides {
        [_, 1] => (rows, columns / LANES * LANES),
        [1, _] => (rows / LANES * LANES, columns / 4 * 4),
        _ => (0, 0),
    };
    // SAFETY: every read is inside `matrix`. `WIDTH` is a multiple of 4, so four columns from a multiple of 4 are adjacent.
    unsafe {
        if matrix.strides[1] == 1 {
            // Eight rows at a time fill whole cache lines of the panels.
            for first in (0..fast_rows).step_by(LANES) {
                for column in (0..fast_columns).step_by(LANES) {
                    for row in first..fast_rows.min(first + LANES) {
                        let eight = T::widen_eight(matrix.at(row, column));
                        _mm256_storeu2_m128(place(row, column + 4), place(row, column), eight);
                    }
                }
            }
        } else {
            for column in (0..fast_columns).step_by(4) {
                for row in (0..fast_rows).step_by(LANES) {
                    let a = T::widen_eight(matrix.at(row, column));
                    let b = T::widen_eight(matrix.at(row, column + 1));
                    let c = T::widen_eight(matrix.at(row, column + 2));
                    let d = T::widen_eight(matrix.at(row, column + 3));
                    for (offset, pair) in transposed_halves([a, b, c, d]).into_iter().enumerate() {
                        _mm256_storeu2_m128(place(row + offset + 4, column), place(row + offset, column), pair);
                    }
                }
            }
        }
        for column in 0..columns.next_multiple_of(WIDTH) {
            for row in if column < fast_columns { fast_rows } else { 0 }..rows {
                *place(row, column) = if column < columns { (*matrix.at(row, column)).widen() } else { 0.0 };
            }
        }
    }
}

/// Transposes the 4 x 4 matrix of the vectors' low halves, and that of their high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn transposed_halves([a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
    let (low_ab, high_ab) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let (low_cd, high_cd) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    [
        _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
        _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
        _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
        _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
    ]
}

/// Writes or adds the product of two packed panels to `out`, which is at most a tile.
///
/// # Safety
/// The panels must have `depth` rows, and `out` must be writable.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn tile(out: Matrix<f32>, left: *const f32, right: *const f32, depth: usize, add: bool) {
    for row in 0..TILE_ROWS {
        for column in [0, TILE_COLUMNS - 1] {
            _mm_prefetch::<_MM_HINT_T0>(out.at(row, column).cast());
        }
    }
    // SAFETY: the caller's promises. Vectors write `out` only if it is a whole tile.
    unsafe {
        let sums = product_of_panels(left, right, depth);
        if out.shape == [TILE_ROWS, TILE_COLUMNS] {
            for (row, sums) in sums.into_iter().enumerate() {
                for (vector, sum) in sums.into_iter().enumerate() {
                    let place = out.at(row, 0).add(vector * LANES);
                    _mm256_storeu_ps(place, if add { _mm256_add_ps(_mm256_loadu_ps(place), sum) } else { sum });
                }
            }
            return;
        }
        let sums: [[f32; TILE_COLUMNS]; TILE_ROWS] = std::mem::transmute(sums);
        for (row, sums) in sums.iter().enumerate().take(out.shape[0]) {
            for (column, &sum) in sums.iter().enumerate().take(out.shape[1]) {
                let place = out.at(row, 0).add(column);
                *place = if add { *place + sum } else { sum };
            }
        }
    }
}

/// The innermost loop. It needs all sixteen registers, and the compiler would keep one of the sums in memory.
///
/// # Safety
/// The panels must have `depth` rows, and at least one.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn product_of_panels(left: *const f32, right: *const f32, depth: usize) -> [[__m256; 3]; TILE_ROWS] {
    let mut sums = [[_mm256_setzero_ps(); 3]; TILE_ROWS];
    // SAFETY: it reads `depth` rows of 16 and of 96 bytes, and writes only its registers.
    unsafe {
        asm!(
            ".p2align 5",
            "2:",
            "vmovups ymm12, [{right}]",
            "vmovups ymm13, [{right} + 32]",
            "vmovups ymm14, [{right} + 64]",
            "vbroadcastss ymm15, dword ptr [{left}]",
            "vfmadd231ps ymm0, ymm12, ymm15",
            "vfmadd231ps ymm1, ymm13, ymm15",
            "vfmadd231ps ymm2, ymm14, ymm15",
            "vbroadcastss ymm15, dword ptr [{left} + 4]",
            "vfmadd231ps ymm3, ymm12, ymm15",
            "vfmadd231ps ymm4, ymm13, ymm15",
            "vfmadd231ps ymm5, ymm14, ymm15",
            "vbroadcastss ymm15, dword ptr [{left} + 8]",
            "vfmadd231ps ymm6, ymm12, ymm15",
            "vfmadd231ps ymm7, ymm13, ymm15",
            "vfmadd231ps ymm8, ymm14, ymm15",
            "vbroadcastss ymm15, dword ptr [{left} + 12]",
            "vfmadd231ps ymm9, ymm12, ymm15",
            "vfmadd231ps ymm10, ymm13, ymm15",
            "vfmadd231ps ymm11, ymm14, ymm15",
            "add {left}, 16",
            "add {right}, 96",
            "cmp {left}, {end}",
            "jne 2b",
            left = inout(reg) left => _,
            right = inout(reg) right => _,
            end = in(reg) left.add(depth * TILE_ROWS),
            inout("ymm0") sums[0][0],
            inout("ymm1") sums[0][1],
            inout("ymm2") sums[0][2],
            inout("ymm3") sums[1][0],
            inout("ymm4") sums[1][1],
            inout("ymm5") sums[1][2],
            inout("ymm6") sums[2][0],
            inout("ymm7") sums[2][1],
            inout("ymm8") sums[2][2],
            inout("ymm9") sums[3][0],
            inout("ymm10") sums[3][1],
            inout("ymm11") sums[3][2],
            out("ymm12") _,
            out("ymm13") _,
            out("ymm14") _,
            out("ymm15") _,
            options(nostack, readonly),
        );
    }
    sums
}
