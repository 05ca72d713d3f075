//! Chooses the wider type for a column whose current type cannot hold later input.

use arrow::datatypes::{DataType, FieldRef};
use differential_deltalake_core::row::column_mapping::retyped;
use differential_deltalake_core::row::evolution::widens;
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, position};
use differential_deltalake_formats::ObservedType;

/// What a run's input requires of a column, or of a nested field.
#[derive(Clone, Copy)]
pub struct ColumnRequirements<'a> {
    /// The type in the `schema` option.
    pub given: Option<&'a DataType>,
    /// The type in the files' own schemas.
    pub declared: Option<&'a DataType>,
    pub observed: Option<&'a ObservedType>,
    pub is_key: bool,
    /// Whether fractional numbers may become text. Those that a table holds have lost theirs.
    pub widens_to_text: bool,
    /// Whether values that are not numbers go to a rejects file.
    pub rejects: bool,
}

impl ColumnRequirements<'_> {
    /// The type that the column needs, or `None` if its `current` type will do.
    pub fn wider_type(&self, current: &DataType) -> Option<DataType> {
        use DataType::*;
        let candidates = self.observed.map(|observed| observed.candidates).unwrap_or_default();
        let inner = |field: &FieldRef, declared, observed| {
            ColumnRequirements { declared, observed, ..*self }
                .wider_type(field.data_type())
                .map_or(field.clone(), |wider| retyped(field, wider))
        };
        let wider = match (self.given, self.declared, current) {
            (Some(given), ..) => given.clone(),
            (_, declared, Struct(fields)) => {
                let declared = |name| match declared {
                    Some(Struct(own)) => Some(own[position(own, name)?].data_type()),
                    _ => None,
                };
                let observed = |name| self.observed?.member(name);
                Struct(
                    fields.iter().map(|field| inner(field, declared(field.name()), observed(field.name()))).collect(),
                )
            }
            (_, declared, List(item)) => {
                let declared = if let Some(List(own)) = declared { Some(own.data_type()) } else { None };
                List(inner(item, declared, self.observed.and_then(ObservedType::item)))
            }
            (_, Some(declared), _) if widens(current, declared) => declared.clone(),
            (_, Some(Decimal128(_, new)), Decimal128(_, old)) if new > old => Decimal128(38, *new),
            (_, Some(declared @ (Utf8 | Float64)), _) if current.is_numeric() => declared.clone(),
            (_, Some(Decimal128(_, scale)), _) if current.is_integer() => Decimal128(38, *scale),
            (_, Some(_), _) => return None,
            _ if self.is_key && current.is_numeric() => Utf8,
            _ if self.widens_to_text && current.is_numeric() && candidates.is_text() && !self.rejects => Utf8,
            _ if current.is_integer() => match candidates.type_with_integers() {
                number if number.is_numeric() => number,
                _ if self.rejects => Float64,
                _ => Utf8,
            },
            (.., Decimal128(_, scale)) => Decimal128(38, candidates.scale().clamp((*scale).max(0) as usize, 38) as i8),
            (.., Boolean | Date32 | Timestamp(..))
                if self.widens_to_text && candidates.has_value() && !self.rejects =>
            {
                match (current, candidates.data_type()) {
                    (Date32, Timestamp(_, None)) | (Timestamp(_, None), Date32) => TIMESTAMP_NTZ,
                    (_, own) if own == *current => own,
                    _ => Utf8,
                }
            }
            _ => return None,
        };
        (wider != *current).then_some(wider)
    }
}
