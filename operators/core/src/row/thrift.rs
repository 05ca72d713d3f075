//! Thrift's compact protocol, in which Parquet has its footer and its page headers. The `parquet` crate keeps its own
//! reader private.

/// It holds the unread bytes.
pub struct ThriftReader<'a>(pub &'a [u8]);

pub const INTEGER: u8 = 5;
pub const LIST: u8 = 9;
pub const STRUCT: u8 = 12;

impl ThriftReader<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    pub fn unsigned(&mut self) -> Option<u64> {
        let length = self.0.iter().take(10).position(|byte| *byte < 0x80)? + 1;
        Some(self.0.split_off(..length)?.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)))
    }

    #[inline]
    pub fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// The id and type of a struct's next field, given the id of the last. Type 0 ends the struct.
    #[inline]
    pub fn field(&mut self, last: u64) -> Option<(u64, u8)> {
        let header = self.byte()?;
        let id = if header >> 4 == 0 && header != 0 { self.unsigned()? / 2 } else { last + u64::from(header >> 4) };
        Some((id & 0xffff, header & 0xf))
    }

    /// The length of a list, and the type of its items.
    pub fn list(&mut self) -> Option<(u64, u8)> {
        let header = self.byte()?;
        Some((if header >> 4 == 15 { self.unsigned()? } else { u64::from(header >> 4) }, header & 0xf))
    }

    pub fn skip(&mut self, kind: u8, levels: u8) -> Option<()> {
        let levels = levels.checked_sub(1)?;
        match kind {
            1 | 2 => Some(()),
            3 => {
                self.byte()?;
                Some(())
            }
            4..=6 => {
                self.unsigned()?;
                Some(())
            }
            7 | 8 => {
                let length = if kind == 7 { 8 } else { self.unsigned()?.try_into().ok()? };
                self.0.split_off(..length)?;
                Some(())
            }
            // In a list a boolean takes a byte.
            LIST => self.list().and_then(|(length, kind)| (0..length).try_for_each(|_| self.skip(kind.max(3), levels))),
            STRUCT => loop {
                match self.field(0)? {
                    (_, 0) => return Some(()),
                    (_, kind) => self.skip(kind, levels)?,
                }
            },
            _ => None,
        }
    }
}
