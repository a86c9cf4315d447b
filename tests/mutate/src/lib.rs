//! Helpers for all fuzz tests. [`fuzz`] runs seeded cases; a case generates valid input, and
//! corrupts it with [`mutate`]. This crate is independent of any format, so any crate's tests can
//! depend on it.
//!
//! `TRIVIUM_FUZZ_SECONDS` makes each test run for that long, and `TRIVIUM_FUZZ_SEED` is the seed of
//! its first case. A failure prints its seed.

mod cases;

pub use cases::fuzz;
pub use fastrand::Rng;

/// Returns a random element of `choices`, which must not be empty.
pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// Returns true with probability `1 / denominator`.
pub fn one_in(random: &mut Rng, denominator: u32) -> bool {
    random.u32(..denominator) == 0
}

/// Returns a number that is small, or adjacent to a power of two. It is still a boundary value when
/// truncated to any width.
pub fn pick_boundary_value(random: &mut Rng) -> u64 {
    let power =
        1u64.checked_shl(pick(random, &[0, 1, 3, 7, 8, 14, 15, 16, 21, 28, 31, 32, 63, 64]));
    power.unwrap_or(0).wrapping_add_signed(random.i64(-2..=1))
}

/// Splits `bytes` into random chunks, as a network might.
pub fn split_randomly<'a>(random: &mut Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let longest = pick(random, &[3, bytes.len(), 16 * bytes.len(), 16 * bytes.len()]);
    let longest = longest.max(bytes.len() / 16).max(1);
    let next = || bytes.split_off(..random.usize(1..=longest).min(bytes.len().max(1)));
    std::iter::from_fn(next).collect()
}

/// Makes a few changes to `bytes`, which may end up longer or shorter.
pub fn mutate(random: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..pick(random, &[1, 1, 1, 2, 4]) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + pick(random, &[1, 2, 8, 64]));
        match random.u8(..12) {
            0 => bytes.truncate(start),
            1 => drop(bytes.drain(start..end)),
            2 => drop(bytes.splice(start..start, [random.u8(..)])),
            3 => {
                let repeated = bytes[start..end].repeat(pick(random, &[1, 1, 2, 100]));
                let offset = pick(random, &[end, bytes.len() - start]);
                bytes.splice(offset..offset, repeated);
            }
            _ => overwrite(random, bytes),
        }
    }
}

/// Makes one change that keeps the length, for bytes whose framing is to stay valid.
pub fn overwrite(random: &mut Rng, bytes: &mut [u8]) {
    if bytes.is_empty() {
        return;
    }
    let (offset, from) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
    let width = pick(random, &[1, 2, 4, 8]).min(bytes.len() - offset);
    match random.u8(..7) {
        0 => bytes[offset] ^= 1 << random.u8(..8),
        1 => bytes[offset] = bytes[offset].wrapping_add_signed(pick(random, &[-2, -1, 1, 2])),
        2 => bytes[offset] = pick(random, b"\0\n\r\\\"#%*+,-./09:[{\x7f\x80\xc3\xff"),
        3 => bytes[offset..offset + width]
            .copy_from_slice(&pick_boundary_value(random).to_be_bytes()[8 - width..]),
        4 => bytes[offset..offset + width]
            .copy_from_slice(&pick_boundary_value(random).to_le_bytes()[..width]),
        5 => bytes.copy_within(from..bytes.len().min(from + width), offset),
        _ => random.fill(&mut bytes[offset..offset + width]),
    }
}
