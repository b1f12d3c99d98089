"""The Triton kernels. A tile is BLOCK_K components by BLOCK_N rows, and is never written to global memory.

`prepare_mixtures` computes everything that depends only on the mixture. If all components fit in one tile,
`accumulate_statistics` is the only pass over the rows. Otherwise `compute_scores` first stores two normalizers per row.

The expansions ‖x‖² − 2x·μ + ‖μ‖² and rᵀx − n·μ suffer from cancellation, and tensor cores truncate as they accumulate.
So x and μ are expressed relative to a center, on a grid whose step is a fraction of σ, and split into integer and
fractional parts. The products of the integer parts, which hold the digits that cancel, are exact. A mixture or a tile
of rows that is too far from the center for this uses direct differences instead.
"""

import triton
import triton.language as tl

# Row indices of `constants`. LOG_SCALE is log(2πσ²)/2. From NORMS on, two rows per block of columns hold ‖μ‖².
BIAS, SLOPE, LOG_SCALE, VARIANCE, BIAS_ERROR, SLOPE_ERROR, NORMS = (tl.constexpr(row) for row in range(7))
# Column indices of `partial_sums`, after the D offsets.
COUNT, SQUARES, LOG_LIKELIHOOD, ENTROPY, EXTRA_COLUMN_COUNT = (tl.constexpr(column) for column in range(5))

# Float16 represents every integer up to this, and float32 the squared distance between two vectors of this norm.
MAX_STEPS = tl.constexpr(2048.0)
# The smallest σ spans one to two times STEPS_PER_SIGMA grid steps. Products require every coordinate of a mean to be
# within MAX_MEAN_SIGMAS·σ of the center. Both were tuned by emulating tensor core rounding, as the tests do.
STEPS_PER_SIGMA = tl.constexpr(16.0)
MAX_MEAN_SIGMAS = tl.constexpr(24.0)


@triton.jit
def _compute_log_scale(variances: tl.tensor) -> tl.tensor:
    return 0.5 * (tl.log(variances) + tl.full((), 1.8378770664093453, tl.float64))  # log 2π


@triton.jit
def _all(conditions: tl.tensor) -> tl.tensor:
    return tl.min(conditions.to(tl.int32)) > 0


@triton.jit
def _split_integer(steps: tl.tensor) -> tuple:
    integer = tl.floor(steps + 0.5)
    return integer, steps - integer


@triton.jit
def _load_on_grid(points: tl.tensor, row_mask: tl.tensor, grid: tl.tensor, d: tl.tensor, D: tl.constexpr) -> tuple:
    """Load columns `d` of rows or means, in grid steps from the center, as exact integer and fractional parts."""
    mask = row_mask[:, None] & (d < D)[None, :]
    points = tl.load(points + tl.arange(0, row_mask.shape[0])[:, None] * D + d[None, :], mask, 0.0)
    integer, fraction = _split_integer(points.to(tl.float32) * tl.load(grid + D))
    return tl.where(mask, integer - tl.load(grid + d, d < D, 0.0)[None, :], 0.0), fraction


@triton.jit
def _compute_squared_norms(integer: tl.tensor, fraction: tl.tensor) -> tuple:
    """Each row's squared norm, as that of its `integer` part and the remainder."""
    return tl.sum(integer * integer, 1), tl.sum(fraction * (2 * integer + fraction), 1)


@triton.jit
def _split_float16(integer: tl.tensor, fraction: tl.tensor) -> tuple:
    """Three float16 terms: the `integer` part, the leading bits of `fraction`, and its trailing bits."""
    leading = fraction.to(tl.float16)
    return integer.to(tl.float16), leading, (fraction - leading.to(tl.float32)).to(tl.float16)


@triton.jit
def _multiply_terms(a: tl.tuple, b: tl.tuple) -> tuple:
    """Multiply two matrices from `_split_float16`. Returns the product of the integer parts, and the remainder.

    Six float16 products take as long as three TF32 products. The smallest are added first, to minimize truncation.
    """
    remainder = tl.dot(a[2], b[0], tl.dot(a[0], b[2], tl.dot(a[1], b[1])))
    return tl.dot(a[0], b[0]), tl.dot(a[1], b[0], tl.dot(a[0], b[1], remainder))


@triton.jit
def _get_component_tile(
    mixture: tl.tuple, k_start: tl.tensor, D: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple:
    """The tile of components at `k_start`: (means pointer, mask of k < K, constants pointer, mean terms pointer)."""
    b, K, means, constants, mean_terms = mixture
    index, block_count, lane = b * tl.cdiv(K, BLOCK_K) + k_start // BLOCK_K, tl.cdiv(D, BLOCK_D), tl.arange(0, BLOCK_K)
    mean_terms += index * block_count * 3 * BLOCK_K * BLOCK_D
    constants += index * (NORMS + 2 * block_count) * BLOCK_K
    return means + (b * K + k_start) * D, k_start + lane < K, constants, mean_terms


@triton.jit
def _locate_constants(components: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Pointers to one `row` of the constants of a tile of `components`."""
    BLOCK_K: tl.constexpr = components[1].shape[0]
    return components[2] + row * BLOCK_K + tl.arange(0, BLOCK_K)


@triton.jit
def _locate_mean_terms(components: tl.tuple, block: tl.tensor, BLOCK_D: tl.constexpr) -> tuple:
    """Pointers to the three `_split_float16` terms of a tile's means, in one `block` of columns."""
    BLOCK_K: tl.constexpr = components[1].shape[0]
    pointers = components[3] + block * 3 * BLOCK_K * BLOCK_D
    pointers += tl.arange(0, BLOCK_K)[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    return pointers, pointers + BLOCK_K * BLOCK_D, pointers + 2 * BLOCK_K * BLOCK_D


@triton.jit(do_not_specialize=["K"])
def prepare_mixtures(
    weights: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    base_logits: tl.tensor,
    constants: tl.tensor,
    mean_terms: tl.tensor,
    grids: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program per mixture. A logit is `base_logit + bias + slope·‖x − μ‖²`.

    A row of `grids` (B, D + 1) is the center in steps, then the steps per unit, or 0 if a mean is out of range.
    """
    dtype: tl.constexpr = means.dtype.element_ty
    b, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    mixture, weights, variances = (b, K, means, constants, mean_terms), weights + b * K, variances + b * K

    # `base_logit` is kept separate, in float64, so that rounding error is independent of the data's scale.
    base_logit, min_variance = tl.zeros((), tl.float64), tl.load(variances)
    for k_start in range(0, K, BLOCK_K):
        variance = tl.load(variances + tl.minimum(k_start + lane, K - 1))
        base_logit -= tl.sum(
            tl.load(weights + k_start + lane, k_start + lane < K, 0.0) * D * _compute_log_scale(variance)
        )
        min_variance = tl.minimum(min_variance, tl.min(variance))
    tl.store(base_logits + b, base_logit)
    for k_start in range(0, K, BLOCK_K):
        k = tl.minimum(k_start + lane, K - 1)
        variance = tl.load(variances + k)
        bias, slope = tl.log(tl.load(weights + k)) - D * _compute_log_scale(variance) - base_logit, -0.5 / variance
        fields = bias, slope, _compute_log_scale(variance), variance, bias - bias.to(dtype), slope - slope.to(dtype)
        for row in tl.static_range(NORMS):
            tl.store(
                _locate_constants(_get_component_tile(mixture, k_start, D, BLOCK_K, BLOCK_D), row),
                fields[row].to(dtype),
            )

    if grids is not None:
        grid, exponent = grids + b * (D + 1), -tl.floor(tl.log2(tl.sqrt(min_variance.to(dtype)) / STEPS_PER_SIGMA))
        in_range = tl.abs(exponent) < 63  # Otherwise the square of a step is outside float32's range.
        # A power of two scales without rounding. It is built from its bits because exp2 is approximate.
        scale = ((exponent.to(tl.int32) + 127) << 23).to(dtype, bitcast=True)
        tl.store(grid + D, scale)
        for block in range(tl.cdiv(D, BLOCK_D)):
            d = block * BLOCK_D + tl.arange(0, BLOCK_D)
            low, high = tl.full(d.shape, float("inf"), dtype), tl.full(d.shape, float("-inf"), dtype)
            for k_start in range(0, K, BLOCK_K):
                k = b * K + tl.minimum(k_start + lane, K - 1)
                mean = tl.load(means + k[:, None] * D + d[None, :], (d < D)[None, :], 0.0)
                low, high = tl.minimum(low, tl.min(mean, 0)), tl.maximum(high, tl.max(mean, 0))
            tl.store(grid + d, _split_integer(0.5 * (low + high) * scale)[0], d < D)
            tl.debug_barrier()  # Every thread reads the grid.
            for k_start in range(0, K, BLOCK_K):
                components = _get_component_tile(mixture, k_start, D, BLOCK_K, BLOCK_D)
                integer, fraction = _load_on_grid(components[0], components[1], grid, d, D)
                terms, norms = _split_float16(integer, fraction), _compute_squared_norms(integer, fraction)
                term_pointers = _locate_mean_terms(components, block, BLOCK_D)
                for term_index in tl.static_range(3):
                    tl.store(term_pointers[term_index], terms[term_index])
                tl.store(_locate_constants(components, NORMS + 2 * block), norms[0])
                tl.store(_locate_constants(components, NORMS + 2 * block + 1), norms[1])
                max_offset = tl.sqrt(tl.load(_locate_constants(components, VARIANCE))) * scale * MAX_MEAN_SIGMAS
                in_range &= _all((norms[0] <= MAX_STEPS * MAX_STEPS) & (tl.max(tl.abs(integer), 1) <= max_offset))
        tl.debug_barrier()
        tl.store(grid + D, tl.where(in_range, scale, 0.0))


@triton.jit
def _is_in_range(rows: tl.tuple, grid: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """Whether a tile of `rows` is close enough to the center for products. It is False for NaN and infinities."""
    in_range = tl.full(rows[1].shape, True, tl.int1)
    for d_start in range(0, D, BLOCK_D):
        integer = _load_on_grid(rows[0], rows[1], grid, d_start + tl.arange(0, BLOCK_D), D)[0]
        in_range &= tl.sum(integer * integer, 1) <= MAX_STEPS * MAX_STEPS
    return _all(in_range) & (tl.load(grid + D) > 0)


@triton.jit
def _load_differences(
    rows: tl.tuple, components: tl.tuple, d: tl.tensor, D: tl.constexpr, HAS_MISSING: tl.constexpr
) -> tuple:
    """x − μ in column `d`, and the mask of rows in which that column is missing."""
    mean = tl.load(components[0] + d + tl.arange(0, components[1].shape[0]) * D, components[1], 0.0)
    x = tl.load(rows[0] + d + tl.arange(0, rows[1].shape[0]) * D, rows[1], 0.0).to(mean.dtype)
    differences = x[None, :] - mean[:, None]
    if HAS_MISSING:
        differences = tl.where((x != x)[None, :], 0.0, differences)
    return differences, x != x


@triton.jit
def _compute_logits(
    rows: tl.tuple,
    components: tl.tuple,
    k_start: tl.tensor,
    label: tl.tensor,
    grid: tl.tensor,
    D: tl.constexpr,
    HAS_MISSING: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple:
    """A tile's logits, squared distances, and missing values per row. It uses products unless `grid` is None."""
    dtype: tl.constexpr = components[0].dtype.element_ty
    squared_distances = tl.zeros((components[1].shape[0], rows[1].shape[0]), dtype)
    missing_counts = tl.zeros(rows[1].shape, dtype)
    # A partial sum per block of columns reduces rounding error.
    for block in range(tl.cdiv(D, BLOCK_D)):
        if grid is None:
            partial = tl.zeros_like(squared_distances)
            for d in range(block * BLOCK_D, tl.minimum((block + 1) * BLOCK_D, D)):
                differences, is_missing = _load_differences(rows, components, d, D, HAS_MISSING)
                partial += differences * differences
                if HAS_MISSING:
                    missing_counts += is_missing.to(dtype)
        else:
            integer, fraction = _load_on_grid(rows[0], rows[1], grid, block * BLOCK_D + tl.arange(0, BLOCK_D), D)
            norms = _compute_squared_norms(integer, fraction)
            term_pointers = _locate_mean_terms(components, block, BLOCK_D)
            means = tl.load(term_pointers[0]), tl.load(term_pointers[1]), tl.load(term_pointers[2])
            exact_part, remainder = _multiply_terms(means, _split_float16(tl.trans(integer), tl.trans(fraction)))
            exact_part = (
                tl.load(_locate_constants(components, NORMS + 2 * block))[:, None] + norms[0][None, :] - 2 * exact_part
            )
            remainder = (
                tl.load(_locate_constants(components, NORMS + 2 * block + 1))[:, None]
                + norms[1][None, :]
                - 2 * remainder
            )
            partial = tl.maximum(exact_part + remainder, 0.0)
        squared_distances += partial
    if grid is None:
        squared_distances = tl.minimum(squared_distances, tl.full((), 1e300 if dtype == tl.float64 else 3e38, dtype))
    else:
        squared_distances *= tl.div_rn(1.0, tl.load(grid + D) * tl.load(grid + D))
    slope, bias = tl.load(_locate_constants(components, SLOPE)), tl.load(_locate_constants(components, BIAS))
    logits = tl.fma(squared_distances, slope[:, None], bias[:, None])
    logits = tl.maximum(logits, tl.full((), -1e300 if dtype == tl.float64 else -1e38, dtype))
    if HAS_MISSING:
        logits += missing_counts[None, :] * tl.load(_locate_constants(components, LOG_SCALE))[:, None]
    is_allowed = components[1][:, None]
    if label is not None:
        is_allowed &= (label < 0)[None, :] | (label[None, :] == k_start + tl.arange(0, logits.shape[0])[:, None])
    return tl.where(is_allowed, logits, float("-inf")), squared_distances, missing_counts


@triton.jit(do_not_specialize=["N", "value_set_count", "label_set_count"])
def compute_scores(
    values: tl.tensor,
    labels: tl.tensor,
    dataset_index: tl.tensor,
    means: tl.tensor,
    base_logits: tl.tensor,
    constants: tl.tensor,
    mean_terms: tl.tensor,
    grids: tl.tensor,
    normalizers: tl.tensor,
    log_prob: tl.tensor,
    component: tl.tensor,
    responsibilities: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    value_set_count: tl.tensor,
    label_set_count: tl.tensor,
    value_stride: tl.tensor,
    D: tl.constexpr,
    HAS_MISSING: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program per mixture and tile of rows. It fills the outputs that are not None."""
    dtype: tl.constexpr = means.dtype.element_ty
    program, tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(N, BLOCK_N)
    b, n_start = program // tile_count, program % tile_count * BLOCK_N
    n, mixture = n_start + tl.arange(0, BLOCK_N), (b, K, means, constants, mean_terms)
    dataset = b if dataset_index is None else tl.load(dataset_index + b)
    rows, row = (values + dataset % value_set_count * value_stride + n_start * D, n < N), b * N + n
    label = None if labels is None else tl.load(labels + dataset % label_set_count * N + n, n < N, -1)
    in_range = 0 if grids is None else _is_in_range(rows, grids + b * (D + 1), D, BLOCK_D)

    # The initial maximum is finite, so that a tile that a label excludes adds 0 instead of NaN.
    max_logit = tl.full((BLOCK_N,), -1e301 if dtype == tl.float64 else -2e38, dtype)
    normalizer, argmax = tl.zeros((BLOCK_N,), dtype), tl.zeros((BLOCK_N,), tl.int32)
    # Each path has its own copy of the loop. Triton would hold a tile that leaves a branch in several layouts at once.
    for use_products in tl.static_range(1 if grids is None else 2):
        if in_range == use_products:
            grid = grids + b * (D + 1) if use_products else None
            for k_start in range(0, K, BLOCK_K):
                components = _get_component_tile(mixture, k_start, D, BLOCK_K, BLOCK_D)
                logits = _compute_logits(rows, components, k_start, label, grid, D, HAS_MISSING, BLOCK_D)[0]
                new_max = tl.max(logits, 0)
                argmax = tl.where(new_max > max_logit, k_start + tl.argmax(logits, 0), argmax)
                new_max = tl.maximum(new_max, max_logit)
                normalizer = normalizer * tl.exp(max_logit - new_max) + tl.sum(tl.exp(logits - new_max[None, :]), 0)
                max_logit = new_max
            if responsibilities is not None:
                for k_start in range(0, K, BLOCK_K):
                    components = _get_component_tile(mixture, k_start, D, BLOCK_K, BLOCK_D)
                    logits = _compute_logits(rows, components, k_start, label, grid, D, HAS_MISSING, BLOCK_D)[0]
                    pointers = responsibilities + row[None, :] * K + k_start + tl.arange(0, BLOCK_K)[:, None]
                    mask = components[1][:, None] & (n < N)[None, :]
                    tl.store(pointers, tl.exp(logits - max_logit[None, :]) / normalizer[None, :], mask)

    if normalizers is not None:
        tl.store(normalizers + 2 * row, max_logit, n < N)
        tl.store(normalizers + 2 * row + 1, normalizer, n < N)
    if log_prob is not None:
        log_normalizer = max_logit.to(tl.float64) + tl.log(normalizer).to(tl.float64)
        tl.store(log_prob + row, (log_normalizer + tl.load(base_logits + b)).to(dtype), n < N)
    if component is not None:
        tl.store(component + row, argmax.to(tl.int64), n < N)


@triton.jit
def _add_in_place(pointers: tl.tensor, terms: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, tl.load(pointers, mask, 0.0) + terms, mask)


@triton.jit
def _add_offsets(
    out: tl.tensor,
    offset_accumulator: tl.tensor,
    responsibilities: tl.tensor,
    rows: tl.tuple,
    components: tl.tuple,
    grid: tl.tensor,
    D: tl.constexpr,
    HAS_MISSING: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Add Σ r·(x − μ) to the D elements at each pointer in `out`. It uses products unless `grid` is None.

    With products and D ≤ BLOCK_D, the sums fit in registers, so they go to `offset_accumulator`, which is returned.
    """
    if grid is None:
        for d in range(D):
            partial = tl.sum(responsibilities * _load_differences(rows, components, d, D, HAS_MISSING)[0], 1)
            _add_in_place(out + d, partial, components[1])
    else:
        # A step per component preserves the precision of one with a tiny weight. The floor avoids subnormals.
        step = tl.maximum(tl.sum(tl.abs(responsibilities), 1) / MAX_STEPS, 1.2e-38)
        scale = 1 / step
        counts = (tl.sum(responsibilities, 1) * scale)[:, None]
        integer, fraction = _split_integer(responsibilities * scale[:, None])
        responsibility_terms = _split_float16(integer, fraction)
        for block in range(tl.cdiv(D, BLOCK_D)):
            d = block * BLOCK_D + tl.arange(0, BLOCK_D)
            term_pointers = _locate_mean_terms(components, block, BLOCK_D)
            x = _load_on_grid(rows[0], rows[1], grid, d, D)
            exact_part, remainder = _multiply_terms(responsibility_terms, _split_float16(x[0], x[1]))
            means = tl.load(term_pointers[0]) + (tl.load(term_pointers[1]).to(tl.float32) + tl.load(term_pointers[2]))
            partial = (exact_part - counts * means + remainder) / tl.load(grid + D) * step[:, None]
            if D <= BLOCK_D:
                offset_accumulator += partial
            else:
                _add_in_place(out[:, None] + d[None, :], partial, components[1][:, None] & (d < D)[None, :])
    tl.debug_barrier()  # The next tile reads what other threads have stored.
    return offset_accumulator


@triton.jit(do_not_specialize=["N", "K", "value_set_count", "weight_set_count", "label_set_count", "chunk_count"])
def accumulate_statistics(
    values: tl.tensor,
    row_weights: tl.tensor,
    labels: tl.tensor,
    dataset_index: tl.tensor,
    means: tl.tensor,
    base_logits: tl.tensor,
    constants: tl.tensor,
    mean_terms: tl.tensor,
    grids: tl.tensor,
    normalizers: tl.tensor,
    partial_sums: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    value_set_count: tl.tensor,
    weight_set_count: tl.tensor,
    label_set_count: tl.tensor,
    value_stride: tl.tensor,
    chunk_count: tl.tensor,
    D: tl.constexpr,
    HAS_MISSING: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program per mixture, chunk of rows and tile of components.

    Each program adds to a separate slice of `partial_sums` (B, chunk_count, K, D + EXTRA_COLUMN_COUNT). There are no
    atomics, so the order of additions and the result are deterministic.
    """
    dtype: tl.constexpr = means.dtype.element_ty
    program, tile_count = tl.program_id(0), tl.cdiv(K, BLOCK_K)
    slot, k_start = (program // tile_count).to(tl.int64), program % tile_count * BLOCK_K
    b, k = slot // chunk_count, k_start + tl.arange(0, BLOCK_K)
    dataset = b if dataset_index is None else tl.load(dataset_index + b)
    values += dataset % value_set_count * value_stride
    components = _get_component_tile((b, K, means, constants, mean_terms), k_start, D, BLOCK_K, BLOCK_D)
    out = partial_sums + (slot * K + k) * (D + EXTRA_COLUMN_COUNT)

    counts, squares = tl.zeros((BLOCK_K,), tl.float64), tl.zeros((BLOCK_K,), tl.float64)
    log_likelihood, entropy = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    offset_accumulator, d = tl.zeros((BLOCK_K, BLOCK_D), tl.float64), tl.arange(0, BLOCK_D)[None, :]
    # The loop invariants that Triton would hoist do not fit in registers.
    for n_start in tl.range(slot % chunk_count * BLOCK_N, N, chunk_count * BLOCK_N, disable_licm=True):
        n = n_start + tl.arange(0, BLOCK_N)
        rows = values + n_start * D, n < N
        label = None if labels is None else tl.load(labels + dataset % label_set_count * N + n, n < N, -1)
        in_range = 0 if grids is None else _is_in_range(rows, grids + b * (D + 1), D, BLOCK_D)
        # Each path has its own copy of the loop body, as in `compute_scores`.
        for use_products in tl.static_range(1 if grids is None else 2):
            if in_range == use_products:
                grid = grids + b * (D + 1) if use_products else None
                logits, squared_distances, missing_counts = _compute_logits(
                    rows, components, k_start, label, grid, D, HAS_MISSING, BLOCK_D
                )
                if normalizers is None:
                    max_logit = tl.max(logits, 0)
                    normalizer = tl.sum(tl.exp(logits - max_logit[None, :]), 0)
                else:
                    max_logit = tl.load(normalizers + 2 * (b * N + n), n < N, float("inf"))
                    normalizer = tl.load(normalizers + 2 * (b * N + n) + 1, n < N, 1.0)
                is_informative = missing_counts < D if label is None else (missing_counts < D) | (label >= 0)
                u = ((n < N) & is_informative).to(dtype)
                if row_weights is not None:
                    u *= tl.load(row_weights + dataset % weight_set_count * N + n, n < N, 0.0)
                responsibilities = tl.exp(logits - max_logit[None, :]) * (u / normalizer)[None, :]

                if k_start == 0:
                    log_sum = tl.log(normalizer).to(tl.float64)
                    log_normalizer = tl.where(n < N, max_logit, 0.0).to(tl.float64) + log_sum
                    log_likelihood += tl.sum(u * (log_normalizer + tl.load(base_logits + b)))
                    entropy += tl.sum(u * log_sum)
                if HAS_MISSING:
                    squared_distances += (
                        missing_counts[None, :] * tl.load(_locate_constants(components, VARIANCE))[:, None]
                    )
                counts += tl.sum(responsibilities, 1).to(tl.float64)
                squares += tl.sum(responsibilities * squared_distances, 1).to(tl.float64)
                offset_accumulator = _add_offsets(
                    out, offset_accumulator, responsibilities, rows, components, grid, D, HAS_MISSING, BLOCK_D
                )

    if grids is not None and D <= BLOCK_D:
        _add_in_place(out[:, None] + d, offset_accumulator, (k < K)[:, None] & (d < D))
    # The first-order correction for rounding BIAS and SLOPE to the rows' dtype.
    bias_correction = counts * tl.load(_locate_constants(components, BIAS_ERROR))
    correction = bias_correction + squares * tl.load(_locate_constants(components, SLOPE_ERROR))
    tl.store(out + D + COUNT, counts, k < K)
    tl.store(out + D + SQUARES, squares, k < K)
    tl.store(
        out + D + LOG_LIKELIHOOD, tl.where(counts == 0, 0.0, correction) + tl.where(k == 0, log_likelihood, 0.0), k < K
    )
    tl.store(out + D + ENTROPY, tl.where(k == 0, entropy, 0.0), k < K)
