//! Takes single values out of a Parquet page of a flat column, and decodes no more of it than leads to them.
//!
//! The `parquet` crate sets up decoders and buffers for each page, which costs more than the few values that a scattered
//! read wants. This knows only the encodings that this library writes. Any other page, or a damaged one, gives `None`.

use std::borrow::Cow;
use std::ops::Range;

use differential_deltalake_core::row::thrift::{INTEGER, STRUCT, ThriftReader};

const PLAIN: i64 = 0;
const DELTA_BINARY_PACKED: i64 = 5;
const RLE_DICTIONARY: i64 = 8;

/// The ids that `PageHeader` gives the headers of a data page of version 1, and of a dictionary page.
const DATA_PAGE: u64 = 5;
const DICTIONARY_PAGE: u64 = 7;

/// Snappy shrinks nothing by more than this factor.
const MAX_COMPRESSION: usize = 32;

/// How wide a column's values are in the encoding PLAIN.
#[derive(Clone, Copy, Debug)]
pub enum Width {
    Bit,
    Bytes(usize),
    /// Each value has its length before it.
    Variable,
}

#[derive(Clone, Copy, Debug)]
pub struct ColumnFormat {
    pub width: Width,
    pub is_nullable: bool,
    pub is_snappy: bool,
}

/// Receives a value as PLAIN has it, without any length. A boolean is one byte.
pub type Deliver<'a> = &'a mut dyn FnMut(Option<&[u8]>);

pub struct Page<'a> {
    format: ColumnFormat,
    /// How many values it has, nulls included.
    count: usize,
    encoding: i64,
    body: Cow<'a, [u8]>,
}

/// The values of a dictionary page.
pub struct Dictionary<'a>(Vec<&'a [u8]>);

impl<'a> Page<'a> {
    /// `bytes` are the page with its header.
    pub fn open(bytes: &'a [u8], format: ColumnFormat) -> Option<Self> {
        let (mut header, mut numbers, mut last) = (ThriftReader(bytes), None, 0);
        while let (id, kind @ 1..) = header.field(last)? {
            match (id, kind) {
                (DATA_PAGE | DICTIONARY_PAGE, STRUCT) => numbers = Some(count_and_encoding(&mut header)?),
                _ => header.skip(kind, 8)?,
            }
            last = id;
        }
        let ((count, encoding), stored) = (numbers?, header.0);
        let body = match format.is_snappy {
            true if snap::raw::decompress_len(stored).ok()? > MAX_COMPRESSION * stored.len() => return None,
            true => snap::raw::Decoder::new().decompress_vec(stored).ok()?.into(),
            false => stored.into(),
        };
        Some(Self { format, count: count.try_into().ok()?, encoding, body })
    }

    pub fn as_dictionary(&self) -> Option<Dictionary<'_>> {
        let mut values = Plain { rest: &self.body, at: 0, width: self.format.width };
        let is_sound = self.encoding == PLAIN && self.count <= self.body.len();
        (0..self.count).map(|index| values.get(index).filter(|_| is_sound)).collect::<Option<_>>().map(Dictionary)
    }

    /// Delivers the values of `rows`, which count from the page's first and must increase.
    pub fn read(
        &self,
        rows: impl Iterator<Item = usize>,
        dictionary: Option<&Dictionary>,
        deliver: Deliver,
    ) -> Option<()> {
        let (mut body, mut levels) = (&self.body[..], None);
        if self.format.is_nullable {
            let length = u32::from_le_bytes(body.split_off(..4)?.try_into().ok()?);
            levels = Some(Hybrid::new(body.split_off(..length as usize)?, 1)?);
        }
        let mut values = match (self.encoding, self.format.width) {
            (PLAIN, width) => Values::Plain(Plain { rest: body, at: 0, width }),
            (RLE_DICTIONARY, _) => Values::Dictionary(Hybrid::new(body.get(1..)?, *body.first()?)?, dictionary?),
            (DELTA_BINARY_PACKED, Width::Bytes(width @ (4 | 8))) => Values::Deltas(Deltas::new(body)?, width),
            _ => return None,
        };
        for row in rows {
            let index = match &mut levels {
                _ if row >= self.count => return None,
                Some(levels) => (levels.get(row)? == 1).then(|| levels.ones_before(row)),
                None => Some(row),
            };
            match (index, &mut values) {
                (None, _) => deliver(None),
                (Some(index), Values::Plain(plain)) => deliver(Some(plain.get(index)?)),
                (Some(index), Values::Dictionary(keys, all)) => deliver(Some(all.0.get(keys.get(index)? as usize)?)),
                (Some(index), Values::Deltas(deltas, width)) => {
                    deliver(Some(&deltas.get(index)?.to_le_bytes()[..*width]))
                }
            }
        }
        Some(())
    }
}

/// The first two fields of a data page's or a dictionary page's header.
fn count_and_encoding(header: &mut ThriftReader) -> Option<(i64, i64)> {
    let (mut numbers, mut last) = ([None; 2], 0);
    while let (id, kind @ 1..) = header.field(last)? {
        match (id, kind) {
            (1 | 2, INTEGER) => numbers[id as usize - 1] = Some(header.signed()?),
            _ => header.skip(kind, 8)?,
        }
        last = id;
    }
    numbers[0].zip(numbers[1])
}

/// Each decoder's `get` takes the index of a value, which must be above that of the last call.
enum Values<'a> {
    Plain(Plain<'a>),
    Dictionary(Hybrid<'a>, &'a Dictionary<'a>),
    Deltas(Deltas<'a>, usize),
}

struct Plain<'a> {
    /// With variable widths it begins at the value `at`, and otherwise at the first.
    rest: &'a [u8],
    at: usize,
    width: Width,
}

impl<'a> Plain<'a> {
    fn get(&mut self, index: usize) -> Option<&'a [u8]> {
        match self.width {
            Width::Bit => Some(if self.rest.get(index / 8)? >> (index % 8) & 1 == 1 { &[1] } else { &[0] }),
            Width::Bytes(width) => self.rest.get(index.checked_mul(width)?..)?.get(..width),
            Width::Variable => loop {
                let (length, rest) = self.rest.split_first_chunk()?;
                let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
                (self.rest, self.at) = (rest, self.at + 1);
                if self.at > index {
                    return Some(value);
                }
            },
        }
    }
}

/// The `index`th of the numbers of `width` bits that are packed in `bytes`. Missing bytes count as zeros.
#[inline]
fn unpack(bytes: &[u8], index: usize, width: u8) -> u64 {
    let bit = index * usize::from(width);
    let rest = bytes.get(bit / 8..).unwrap_or_default();
    let word = match rest.first_chunk() {
        Some(word) => u128::from_le_bytes(*word),
        None => rest.iter().rev().fold(0, |word, byte| word << 8 | u128::from(*byte)),
    };
    (word >> (bit % 8)) as u64 & ((1u128 << width) - 1) as u64
}

/// The wrapping sum of some of the numbers of `width` bits that are packed in `bytes`.
fn sum(bytes: &[u8], indices: Range<usize>, width: u8) -> u64 {
    const WINDOW: usize = 512;
    let (bits, mask) = (usize::from(width), ((1u128 << width) - 1) as u64);
    match bytes.first_chunk::<{ WINDOW + 8 }>() {
        _ if width == 0 => 0,
        // A scattered read spends most of its time here. This loop needs no bounds checks and no wide shifts.
        Some(window) if bits <= 56 && indices.end * bits <= 8 * WINDOW => {
            let word = |bit: usize| u64::from_le_bytes(std::array::from_fn(|nth| window[bit / 8 % WINDOW + nth]));
            indices.map(|index| word(index * bits) >> (index * bits % 8) & mask).fold(0, u64::wrapping_add)
        }
        _ => indices.map(|index| unpack(bytes, index, width)).fold(0, u64::wrapping_add),
    }
}

/// Parquet's hybrid of run-length encoding and bit packing.
struct Hybrid<'a> {
    rest: ThriftReader<'a>,
    width: u8,
    /// The current run: its values' indices, its bytes, and whether those are one value that repeats.
    indices: Range<usize>,
    run: &'a [u8],
    repeats: bool,
    /// For a width of 1, how many ones the earlier runs have.
    ones: usize,
}

impl<'a> Hybrid<'a> {
    fn new(bytes: &'a [u8], width: u8) -> Option<Self> {
        (width <= 32).then_some(Self {
            rest: ThriftReader(bytes),
            width,
            indices: 0..0,
            run: &[],
            repeats: false,
            ones: 0,
        })
    }

    fn get(&mut self, index: usize) -> Option<u64> {
        while index >= self.indices.end {
            if self.width == 1 {
                self.ones = self.ones_before(self.indices.end);
            }
            let (header, width) = (u32::try_from(self.rest.unsigned()?).ok()? as usize, usize::from(self.width));
            self.repeats = header % 2 == 0;
            let (count, length) =
                if self.repeats { (header / 2, width.div_ceil(8)) } else { (header / 2 * 8, header / 2 * width) };
            (self.run, self.indices) = (self.rest.0.split_off(..length)?, self.indices.end..self.indices.end + count);
        }
        Some(unpack(self.run, if self.repeats { 0 } else { index - self.indices.start }, self.width))
    }

    /// For a width of 1, how many ones precede an index of the current run.
    fn ones_before(&self, index: usize) -> usize {
        let count = index - self.indices.start;
        if self.repeats {
            return self.ones + count * usize::from(self.run[0] & 1);
        }
        let last = self.run.get(count / 8).map_or(0, |byte| byte & ((1 << (count % 8)) - 1));
        self.ones + self.run[..count / 8].iter().chain([&last]).map(|byte| byte.count_ones() as usize).sum::<usize>()
    }
}

/// The encoding DELTA_BINARY_PACKED. A block has its least delta, and then miniblocks of each delta's excess over that.
struct Deltas<'a> {
    rest: ThriftReader<'a>,
    miniblocks: usize,
    miniblock_values: usize,
    /// The value with the index `at`.
    value: i64,
    at: usize,
    least_delta: i64,
    /// The widths of the block's later miniblocks.
    widths: &'a [u8],
    /// The current miniblock: its bytes and those after it, its width, and how many of its deltas have been added.
    packed: &'a [u8],
    width: u8,
    added: usize,
}

impl<'a> Deltas<'a> {
    fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = ThriftReader(bytes);
        let mut number = || Some(u32::try_from(rest.unsigned()?).ok()? as usize);
        let (block_values, miniblocks, _) = (number()?, number()?, number()?);
        let (miniblock_values, value) =
            (block_values.checked_div(miniblocks).filter(|count| *count > 0)?, rest.signed()?);
        let (at, least_delta, widths, packed, width) = Default::default();
        Some(Self {
            rest,
            miniblocks,
            miniblock_values,
            value,
            at,
            least_delta,
            widths,
            packed,
            width,
            added: miniblock_values,
        })
    }

    fn get(&mut self, index: usize) -> Option<i64> {
        while self.at < index {
            if self.added == self.miniblock_values {
                if self.widths.is_empty() {
                    (self.least_delta, self.widths) = (self.rest.signed()?, self.rest.0.split_off(..self.miniblocks)?);
                }
                self.width = self.widths.split_off_first().copied().filter(|width| *width <= 64)?;
                (self.packed, self.added) = (self.rest.0, 0);
                self.rest.0.split_off(..self.miniblock_values * usize::from(self.width) / 8)?;
            }
            let count = (index - self.at).min(self.miniblock_values - self.added);
            let excess = sum(self.packed, self.added..self.added + count, self.width);
            self.value =
                self.value.wrapping_add(excess as i64).wrapping_add(self.least_delta.wrapping_mul(count as i64));
            (self.at, self.added) = (self.at + count, self.added + count);
        }
        Some(self.value)
    }
}
