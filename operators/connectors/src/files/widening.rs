//! The wider type that a column gets when later input does not fit the one that it has.

use arrow::datatypes::{DataType, FieldRef};
use differential_deltalake_core::row::column_mapping::retyped;
use differential_deltalake_core::row::evolution::widens;
use differential_deltalake_core::row::schema::position;
use differential_deltalake_formats::Seen;

/// What the input of a run says of a column, or of a field in one.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// By the `schema` option.
    pub given: Option<&'a DataType>,
    /// By the files' own schemas.
    pub declared: Option<&'a DataType>,
    pub seen: Option<&'a Seen>,
    pub is_key: bool,
    /// Whether values that are no numbers are set aside.
    pub rejects: bool,
}

impl Wanted<'_> {
    /// `None` if the column can stay as it `is`.
    pub fn beside(&self, is: &DataType) -> Option<DataType> {
        use DataType::*;
        let guess = self.seen.map(|seen| seen.guess).unwrap_or_default();
        let inner = |field: &FieldRef, declared, seen| {
            Wanted { declared, seen, ..*self }
                .beside(field.data_type())
                .map_or(field.clone(), |wider| retyped(field, wider))
        };
        let wider = match (self.given, self.declared, is) {
            (Some(given), ..) => given.clone(),
            (_, declared, Struct(fields)) => {
                let declared = |name| match declared {
                    Some(Struct(own)) => Some(own[position(own, name)?].data_type()),
                    _ => None,
                };
                let seen = |name| self.seen?.member(name);
                Struct(fields.iter().map(|field| inner(field, declared(field.name()), seen(field.name()))).collect())
            }
            (_, declared, List(item)) => {
                let declared = if let Some(List(own)) = declared { Some(own.data_type()) } else { None };
                List(inner(item, declared, self.seen.and_then(Seen::item)))
            }
            (_, Some(declared), _) if widens(is, declared) => declared.clone(),
            (_, Some(Decimal128(_, new)), Decimal128(_, old)) if new > old => Decimal128(38, *new),
            (_, Some(declared @ (Utf8 | Float64)), _) if is.is_numeric() => declared.clone(),
            (_, Some(Decimal128(_, scale)), _) if is.is_integer() => Decimal128(38, *scale),
            (_, Some(_), _) => return None,
            _ if self.is_key && is.is_numeric() => Utf8,
            _ if is.is_integer() => match guess.beside_integers() {
                number if number.is_numeric() => number,
                _ if self.rejects => Float64,
                _ => Utf8,
            },
            (.., Decimal128(_, scale)) => Decimal128(38, guess.scale().clamp((*scale).max(0) as usize, 38) as i8),
            _ => return None,
        };
        (wider != *is).then_some(wider)
    }
}
