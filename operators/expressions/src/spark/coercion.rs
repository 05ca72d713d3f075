//! Spark's casts, and the common type that it gives to several values.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::Float64Type;
use datafusion_common::{Result, plan_datafusion_err, plan_err};
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, timestamp, type_name};
use sqlparser::ast::{self, ExactNumberInfo};

use crate::casts;
use crate::expression::Expression;
use crate::types::{MAX_PRECISION, digits};

pub fn data_type(written: &ast::DataType) -> Result<DataType> {
    if let ast::DataType::Decimal(size) | ast::DataType::Dec(size) | ast::DataType::Numeric(size) = written {
        let (precision, scale) = match *size {
            ExactNumberInfo::None => (10, 0),
            ExactNumberInfo::Precision(precision) => (precision, 0),
            ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
        };
        if (1..=MAX_PRECISION.into()).contains(&precision) && (0..=precision as i64).contains(&scale) {
            return Ok(Decimal128(precision as u8, scale as i8));
        }
    }
    Ok(match &*written.to_string().to_lowercase() {
        "boolean" => Boolean,
        "tinyint" | "byte" => Int8,
        "smallint" | "short" => Int16,
        "int" | "integer" => Int32,
        "bigint" | "long" => Int64,
        "float" | "real" => Float32,
        "double" => Float64,
        "string" => Utf8,
        "date" => Date32,
        "timestamp" | "timestamp_ltz" => timestamp(),
        "timestamp_ntz" => TIMESTAMP_NTZ,
        _ => return plan_err!("the type {written} is not supported"),
    })
}

pub fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, Date32 | Timestamp(..))
}

/// Whether a text is in the plain form of a type, which every engine reads alike.
fn is_plain(text: &str, to: &DataType) -> bool {
    let shape: String = text.chars().map(|letter| if letter.is_ascii_digit() { '0' } else { letter }).collect();
    match (to, shape.strip_prefix("0000-00-00")) {
        (Date32, time) => time == Some(""),
        (Timestamp(_, zone), Some(time)) => {
            let mut offsets = ["Z", "+00:00", "-00:00"].into_iter().filter(|_| zone.is_some() && time.len() > 9);
            let time = offsets.find_map(|offset| time.strip_suffix(offset)).unwrap_or(time).replacen('T', " ", 1);
            [0, 9, 11, 12, 13, 14, 15, 16].contains(&time.len()) && " 00:00:00.000000".starts_with(&time)
        }
        _ => {
            let unsigned = shape.strip_prefix('-').unwrap_or(&shape);
            let digits = if to.is_integer() { unsigned.into() } else { unsigned.replacen("0.0", "0", 1) };
            to.is_numeric() && !digits.is_empty() && digits.bytes().all(|digit| digit == b'0')
        }
    }
}

pub fn cast(value: Expression, to: &DataType) -> Result<Expression> {
    let from = &value.data_type().clone();
    match (from, to) {
        _ if from == to || from.is_null() => casts::cast(value, to),
        (Utf8, _) if let Some(text) = value.as_text() => {
            let refusal = plan_datafusion_err!("'{text}' is not in the plain form of {}", type_name(to));
            let converted = is_plain(text, to).then(|| casts::cast(value, to)).transpose()?;
            converted.filter(|converted| converted.as_literal().is_some()).ok_or(refusal)
        }
        // Spark rounds the digits that the number prints as.
        (Float64, Decimal128(..)) => casts::cast(casts::cast(finite_or_null(value), &Utf8)?, to),
        (Decimal128(..), Float32) => casts::cast(casts::cast(value, &Utf8)?, to),
        (Float32, Decimal128(..)) => cast(casts::cast(value, &Float64)?, to),
        _ if from.is_numeric() && to.is_numeric() => casts::cast(value, to),
        _ if is_time(from) && is_time(to) => casts::cast(value, to),
        (Boolean | Date32, Utf8) => casts::cast(value, to),
        (_, Utf8) if digits(from).is_some() => casts::cast(value, to),
        (Boolean, _) if to.is_integer() => casts::cast(value, to),
        _ => plan_err!("a cast from {} to {} is not supported", type_name(from), type_name(to)),
    }
}

fn finite_or_null(value: Expression) -> Expression {
    Expression::of_arrays(vec![value], Float64, |values| {
        let values = values[0].as_primitive::<Float64Type>();
        Ok(Arc::new(values.unary_opt::<_, Float64Type>(|x| x.is_finite().then_some(x))))
    })
}

fn wider(a: &DataType, b: &DataType) -> Option<DataType> {
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        _ if a.is_integer() && b.is_integer() => a.max(b).clone(),
        _ if let (Some(a), Some(b)) = (digits(a), digits(b)) => {
            let (whole, scale) = ((a.0 as i8 - a.1).max(b.0 as i8 - b.1), a.1.max(b.1));
            // Beyond that Spark drops digits, and its versions differ on which.
            ((whole + scale) as u8 <= MAX_PRECISION).then_some(Decimal128((whole + scale) as u8, scale))?
        }
        _ if a.is_numeric() && b.is_numeric() => Float64,
        (Date32, Timestamp(..)) | (Timestamp(_, None), Timestamp(..)) => b.clone(),
        (Timestamp(..), Date32 | Timestamp(..)) => a.clone(),
        _ => return None,
    })
}

/// Casts values to their common type. A literal text takes the type of the others.
pub fn unify(values: Vec<Expression>) -> Result<Vec<Expression>> {
    let mut common = Null;
    for own in values.iter().filter(|value| value.as_text().is_none()).map(Expression::data_type) {
        let mismatch = || plan_datafusion_err!("mixing {} and {} is not supported", type_name(&common), type_name(own));
        common = wider(&common, own).filter(|wider| !wider.is_nested()).ok_or_else(mismatch)?;
    }
    let common = match common {
        own if values.iter().all(|value| value.as_text().is_none()) => own,
        Null => Utf8,
        own if own.is_integer() => Int64,
        own if own.is_numeric() => Float64,
        own => own,
    };
    values.into_iter().map(|value| cast(value, &common)).collect()
}
