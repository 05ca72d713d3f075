//! Hashes of text or bytes, in lower-case hexadecimal.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::DataType::{Binary, Int64, Utf8};
use datafusion_common::{Result, ScalarValue, plan_err};
use md5::{Digest, Md5};
use ring::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA384, SHA512};

use super::{Rule, exactly, typed};
use crate::casts::cast;
use crate::expression::Expression;

pub const RULES: &[(&str, Rule)] = &[
    ("crc32", |arguments| {
        let kernel = |values: &[ArrayRef]| {
            let sums = values[0].as_binary::<i32>().iter().map(|bytes| Some(i64::from(crc32fast::hash(bytes?))));
            Ok(Arc::new(sums.collect::<Int64Array>()) as ArrayRef)
        };
        Ok(Expression::of_arrays(bytes(arguments)?, Int64, kernel).infallible())
    }),
    ("md5", |arguments| hash(arguments, |bytes| hexadecimal(&Md5::digest(bytes)))),
    ("sha1", |arguments| sha(arguments, &SHA1_FOR_LEGACY_USE_ONLY)),
    ("sha2", |arguments| {
        let [value, bits] = exactly(arguments)?;
        match bits.as_literal() {
            Some(ScalarValue::Int64(Some(0 | 256))) => sha(vec![value], &SHA256),
            Some(ScalarValue::Int64(Some(384))) => sha(vec![value], &SHA384),
            Some(ScalarValue::Int64(Some(512))) => sha(vec![value], &SHA512),
            _ => plan_err!("the number of bits must be 256, 384 or 512"),
        }
    }),
    ("sha256", |arguments| sha(arguments, &SHA256)),
];

/// The one argument, as bytes. A number is refused, as both engines do.
fn bytes(arguments: Vec<Expression>) -> Result<Vec<Expression>> {
    let [value] = exactly(arguments)?;
    let value = if *value.data_type() == Utf8 { cast(value, &Binary)?.infallible() } else { value };
    typed(vec![value], 1, &[Binary])
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

fn hash(arguments: Vec<Expression>, digest: impl Fn(&[u8]) -> String + Send + Sync + 'static) -> Result<Expression> {
    let kernel = move |values: &[ArrayRef]| {
        Ok(Arc::new(values[0].as_binary::<i32>().iter().map(|bytes| bytes.map(&digest)).collect::<StringArray>())
            as ArrayRef)
    };
    Ok(Expression::of_arrays(bytes(arguments)?, Utf8, kernel).infallible())
}

fn sha(arguments: Vec<Expression>, algorithm: &'static Algorithm) -> Result<Expression> {
    hash(arguments, move |bytes| hexadecimal(digest::digest(algorithm, bytes).as_ref()))
}
