//! Searches a name or a header for any of several bytes, eight at a time. Every message is searched
//! about six times, in slices too short to amortize a call to `memchr`.

/// Eight bytes, little-endian. Each test returns a mask whose lowest set bit is in the first
/// matching byte; a borrow may set higher bits.
#[derive(Clone, Copy)]
pub struct Word(u64);

const fn repeat_byte(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

impl Word {
    #[inline]
    pub fn mask_equal(self, byte: u8) -> u64 {
        Self(self.0 ^ repeat_byte(byte)).mask_below(1)
    }

    /// Returns the mask of the bytes below `limit`, which is at most 128.
    #[inline]
    pub fn mask_below(self, limit: u8) -> u64 {
        self.0.wrapping_sub(repeat_byte(limit)) & !self.0 & repeat_byte(0x80)
    }

    #[inline]
    pub fn mask_non_ascii(self) -> u64 {
        self.0 & repeat_byte(0x80)
    }
}

/// Returns the index of the first byte that matches `test`.
#[inline(always)]
pub fn find(bytes: &[u8], test: impl Fn(Word) -> u64) -> Option<usize> {
    let find_in_word = |word| {
        Some(test(Word(word)))
            .filter(|&mask| mask != 0)
            .map(|mask| mask.trailing_zeros() as usize / 8)
    };
    let Some(last) = bytes.last_chunk() else {
        let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        return find_in_word(word).filter(|&offset| offset < bytes.len());
    };
    for (index, word) in bytes.as_chunks().0.iter().enumerate() {
        if let Some(offset) = find_in_word(u64::from_le_bytes(*word)) {
            return Some(8 * index + offset);
        }
    }
    find_in_word(u64::from_le_bytes(*last)).map(|offset| bytes.len() - 8 + offset)
}

#[inline(always)]
pub fn any(bytes: &[u8], test: impl Fn(Word) -> u64) -> bool {
    find(bytes, test).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_matches_bytewise_search() {
        let is_match = |byte: &u8| *byte == b':' || *byte < b' ' || !byte.is_ascii();
        let test =
            |word: Word| word.mask_equal(b':') | word.mask_below(b' ') | word.mask_non_ascii();
        for (len, byte) in (0..20).flat_map(|len| (0..=255).map(move |byte| (len, byte))) {
            for from in 0..=len {
                let bytes: Vec<_> =
                    (0..len).map(|offset| if offset < from { b';' } else { byte }).collect();
                assert_eq!(find(&bytes, test), bytes.iter().position(is_match));
            }
        }
    }
}
