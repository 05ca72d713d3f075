//! The messages of a replication connection, in version 1 of `pgoutput`'s protocol.
//!
//! In that version the server sends a transaction only once it has committed, and in the order of the commits.

use differential_deltalake_core::error::Result;
use serde::{Deserialize, Serialize};

use super::client::{Cursor, malformed};

/// PostgreSQL counts microseconds from 2000.
pub const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

/// A position in the write-ahead log. To be *at* it is to hold the transactions whose commits begin before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl std::fmt::Display for Lsn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = differential_deltalake_core::error::Error;

    fn try_from(text: String) -> Result<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).map(u64::from).map_err(|_| malformed());
        let (high, low) = text.split_once('/').ok_or_else(malformed)?;
        Ok(Self(half(high)? << 32 | half(low)?))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Value<'a> {
    Null,
    /// A large value that the update did not change, and that the log therefore lacks.
    Unchanged,
    Text(&'a [u8]),
}

pub struct RelationColumn {
    pub name: String,
    pub type_id: u32,
    pub is_identity: bool,
}

/// A change of one row. Its values are in the order of its relation's columns.
#[derive(Default)]
pub struct RowChange<'a> {
    pub relation: u32,
    /// The old row, or its key if that has changed. It is empty otherwise.
    pub old: Vec<Value<'a>>,
    /// It is empty for a delete.
    pub new: Vec<Value<'a>>,
}

pub enum Message {
    /// All transactions before this position have been sent.
    Keepalive(Lsn),
    /// `time` is the commit's, in microseconds since 1970, and `delay` is how long ago that was.
    Begin {
        commit: Lsn,
        time: i64,
        delay: i64,
        transaction: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation {
        id: u32,
        columns: Vec<RelationColumn>,
    },
    /// The change has been put into the buffer that was given.
    Row,
    Truncate(Vec<u32>),
    Other,
}

fn read_values<'a>(body: &mut Cursor<'a>, values: &mut Vec<Value<'a>>) -> Result<()> {
    for _ in 0..body.u16()? {
        values.push(match body.u8()? {
            b'n' => Value::Null,
            b'u' => Value::Unchanged,
            b't' => Value::Text(body.u32().and_then(|length| body.bytes(length as usize))?),
            _ => return Err(malformed()),
        });
    }
    Ok(())
}

/// Parses the body of a `CopyData` message.
#[inline]
pub fn parse<'a>(message: &'a [u8], change: &mut RowChange<'a>) -> Result<Message> {
    let mut body = Cursor(message);
    match body.u8()? {
        b'k' => return Ok(Message::Keepalive(Lsn(body.u64()?))),
        b'w' => _ = body.bytes(16)?,
        _ => return Ok(Message::Other),
    }
    let sent = body.u64()? as i64;
    Ok(match body.u8()? {
        b'B' => {
            let (commit, time, transaction) = (Lsn(body.u64()?), body.u64()? as i64, body.u32()?);
            Message::Begin {
                commit,
                time: time.saturating_add(POSTGRES_EPOCH),
                delay: sent.saturating_sub(time),
                transaction,
            }
        }
        b'C' => body.bytes(9).and_then(|_| body.u64()).map(|end| Message::Commit { end: Lsn(end) })?,
        b'R' => {
            let (id, _schema, _name, _identity, count) =
                (body.u32()?, body.text()?, body.text()?, body.u8()?, body.u16()?);
            let mut column = || {
                let (flags, name, type_id, _modifier) = (body.u8()?, body.text()?, body.u32()?, body.u32()?);
                Ok(RelationColumn { name, type_id, is_identity: flags & 1 != 0 })
            };
            Message::Relation { id, columns: (0..count).map(|_| column()).collect::<Result<_>>()? }
        }
        b'I' | b'U' | b'D' => {
            change.relation = body.u32()?;
            while !body.0.is_empty() {
                let values = if body.u8()? == b'N' { &mut change.new } else { &mut change.old };
                read_values(&mut body, values)?;
            }
            Message::Row
        }
        b'T' => {
            let (count, _options) = (body.u32()?, body.u8()?);
            Message::Truncate((0..count).map(|_| body.u32()).collect::<Result<_>>()?)
        }
        _ => Message::Other,
    })
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn an_update_is_parsed_and_a_damaged_one_is_refused_or_fits_its_bytes() {
        let update = [b"w", &[0; 24][..], b"U\0\0\0\x07K\0\x01t\0\0\0\x011N\0\x02un"].concat();
        let mut change = RowChange::default();
        assert!(matches!(parse(&update, &mut change), Ok(Message::Row)));
        assert!(
            change.relation == 7 && change.old == [Value::Text(b"1")] && change.new == [Value::Unchanged, Value::Null]
        );

        let random = &mut StdRng::seed_from_u64(0);
        for _ in 0..100_000 {
            let mut bytes = update[..random.random_range(20..=update.len())].to_vec();
            for _ in 0..3 {
                let at = random.random_range(19..bytes.len());
                bytes[at] = *b"\0\x01\xffBCRIUDTNtn".choose(random).unwrap();
            }
            let mut change = RowChange::default();
            assert!(parse(&bytes, &mut change).is_err() || change.old.len() + change.new.len() < bytes.len());
        }
    }
}
