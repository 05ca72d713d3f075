//! Encodes and reads deletion vectors. The vectors of a commit, or a worker's share of them, are packed into one file.
//!
//! The protocol allows a small vector to be inline in the log. This library reads those but never writes them: Spark's
//! VACUUM fails on one, and Trino refuses it.
//!
//! The framing is done here, because the kernel's writer rebuilds each bitmap from its positions and
//! its reader downloads a whole file for each vector in it.

use std::borrow::Cow;
use std::collections::HashMap;

use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_engine::message::StoredVector;
use futures::{StreamExt, TryStreamExt};
use roaring::{RoaringBitmap, RoaringTreemap};
use uuid::Uuid;

use crate::log::actions::{VectorDescriptor, decode_path};
use crate::store::{PARALLEL, Store};

const FILE_VERSION: u8 = 1;
const MAGIC: [u8; 4] = 1_681_511_377u32.to_le_bytes();

/// The storage types of a vector: inline in the log, in a file of the table named by a UUID, and at an absolute path.
pub const INLINE: &str = "i";
const RELATIVE: &str = "u";
pub const ABSOLUTE: &str = "p";

/// Bitmaps up to this many bytes are run-length encoded where that helps.
const LONGEST_COMPRESSED: usize = 16 << 10;

/// The deletion vectors of one file.
pub struct PackedVectors {
    pub vectors: Vec<StoredVector>,
    /// `None` if there is no vector.
    pub file: Option<(String, Bytes)>,
}

pub fn pack<'a>(bitmaps: impl Iterator<Item = &'a RoaringBitmap> + Clone) -> Result<PackedVectors> {
    let id = Uuid::new_v4();
    let size: usize = bitmaps.clone().map(|bitmap| bitmap.serialized_size() + 24).sum();
    if size >= i32::MAX as usize {
        bail!(Data, "one commit's deletion vectors would take more than 2 GiB; delete fewer rows in an epoch");
    }
    let mut file = Vec::with_capacity(size + 1);
    file.push(FILE_VERSION);
    let vectors = bitmaps.map(|bitmap| {
        let offset = file.len();
        file.extend([0; 4]);
        encode(bitmap, &mut file);
        let length = file.len() - offset - 4;
        file[offset..offset + 4].copy_from_slice(&(length as u32).to_be_bytes());
        file.extend(crc32fast::hash(&file[offset + 4..]).to_be_bytes());
        StoredVector { file: id.as_u128(), offset: offset as u32, size: length as u32, cardinality: bitmap.len() }
    });
    let vectors = vectors.collect();
    Ok(PackedVectors { vectors, file: (file.len() > 1).then(|| (file_name(id.as_u128()), file.into())) })
}

pub fn file_name(id: u128) -> String {
    format!("deletion_vector_{}.bin", Uuid::from_u128(id))
}

/// How the log names a vector.
pub fn describe(StoredVector { file, offset, size, cardinality }: StoredVector) -> VectorDescriptor {
    VectorDescriptor {
        storage_type: RELATIVE.into(),
        path_or_inline_dv: z85::encode(Uuid::from_u128(file).as_bytes()),
        offset: Some(offset as i32),
        size_in_bytes: size as i32,
        cardinality: cardinality as i64,
    }
}

/// Writes a 64-bit Roaring bitmap with a single 32-bit bucket, since all positions are below 2^32.
fn encode(bitmap: &RoaringBitmap, out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.extend(1u64.to_le_bytes());
    out.extend(0u32.to_le_bytes());
    let mut bitmap = Cow::Borrowed(bitmap);
    if bitmap.serialized_size() <= LONGEST_COMPRESSED {
        bitmap.to_mut().optimize();
    }
    bitmap.serialize_into(out).expect("a vector takes any bytes");
}

/// Reads vectors, fetching each of their files once.
pub async fn read(store: &Store, vectors: &[&VectorDescriptor]) -> Result<Vec<RoaringBitmap>> {
    let mut by_file = HashMap::<_, Vec<_>>::new();
    for (at, vector) in vectors.iter().enumerate() {
        by_file.entry(path(vector)?).or_default().push(at);
    }
    let mut bitmaps = vec![RoaringBitmap::new(); vectors.len()];
    let fetch = async |(path, wanted): (Option<String>, Vec<usize>)| {
        let Some(path) = path else { return Ok::<_, Error>((None, wanted)) };
        let bytes =
            store.get_whole(&path).await?.ok_or_else(|| damaged(&path, "is missing, and may have been vacuumed"))?;
        Ok((Some((path, bytes)), wanted))
    };
    let mut files = futures::stream::iter(by_file).map(fetch).buffer_unordered(PARALLEL);
    while let Some((file, wanted)) = files.try_next().await? {
        for at in wanted {
            let vector = vectors[at];
            let (name, bitmap) = match &file {
                Some((path, bytes)) => (path.as_str(), unframe(bytes, vector).and_then(decode)),
                None => ("in the log", z85::decode(&vector.path_or_inline_dv).ok().and_then(|bytes| decode(&bytes))),
            };
            let bitmap = bitmap.filter(|bitmap| bitmap.len() as i64 == vector.cardinality);
            bitmaps[at] = bitmap.ok_or_else(|| damaged(name, "is damaged"))?;
        }
    }
    Ok(bitmaps)
}

/// The file that holds a vector, or `None` if the vector is inline.
pub fn path(vector: &VectorDescriptor) -> Result<Option<String>> {
    let text = &vector.path_or_inline_dv;
    match vector.storage_type.as_str() {
        INLINE => Ok(None),
        ABSOLUTE => Ok(Some(decode_path(text))),
        RELATIVE => {
            let named = text.split_at_checked(text.len().wrapping_sub(20)).and_then(|(folder, id)| {
                let id = Uuid::from_slice(&z85::decode(id).ok()?).ok()?;
                Some(format!("{folder}{}deletion_vector_{id}.bin", if folder.is_empty() { "" } else { "/" }))
            });
            named.map(Some).ok_or_else(|| damaged(text, "has a damaged name"))
        }
        _ => Err(damaged(text, "has an unknown storage type")),
    }
}

fn unframe<'a>(file: &'a [u8], vector: &VectorDescriptor) -> Option<&'a [u8]> {
    let frame = file.get(usize::try_from(vector.offset.unwrap_or(1)).ok()?..)?;
    let (length, rest) = frame.split_first_chunk()?;
    let (data, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    (file[0] == FILE_VERSION && *rest.first_chunk()? == crc32fast::hash(data).to_be_bytes()).then_some(data)
}

fn decode(data: &[u8]) -> Option<RoaringBitmap> {
    let positions = RoaringTreemap::deserialize_from(data.strip_prefix(&MAGIC)?).ok()?;
    let low = positions.bitmaps().find(|(high, _)| *high == 0).map(|(_, low)| low.clone());
    Some(low.unwrap_or_default()).filter(|low| low.len() == positions.len())
}

fn damaged(name: &str, how: &str) -> Error {
    error!(Table, "the deletion vector {name} {how}; restore it from a copy")
}
