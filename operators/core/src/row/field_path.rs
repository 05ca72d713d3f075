//! Paths to a column, or to a field inside its structs.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, FieldRef, Fields};

use super::schema::position;

/// A column's position, and then a position in each struct on the way to a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPath {
    pub column: usize,
    inside: Vec<usize>,
}

impl From<usize> for FieldPath {
    fn from(column: usize) -> Self {
        Self { column, inside: Vec::new() }
    }
}

fn members(field: &FieldRef) -> Option<&Fields> {
    if let DataType::Struct(members) = field.data_type() { Some(members) } else { None }
}

impl FieldPath {
    /// Finds the field that `names` lead to, in any letter case.
    pub fn find<'a>(fields: &Fields, names: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut names = names.into_iter();
        let mut path = Self::from(position(fields, names.next()?)?);
        let mut field = &fields[path.column];
        for name in names {
            let members = members(field)?;
            let at = position(members, name)?;
            path.inside.push(at);
            field = &members[at];
        }
        Some(path)
    }

    /// The fields on the way, from the column on. `fields` must have the shape of those in which the path was found.
    pub fn fields<'a>(&self, fields: &'a Fields) -> Vec<&'a FieldRef> {
        let mut inside = self.inside.iter();
        std::iter::successors(fields.get(self.column), |field| members(field)?.get(*inside.next()?)).collect()
    }

    pub fn names(&self, fields: &Fields) -> Vec<String> {
        self.fields(fields).into_iter().map(|field| field.name().clone()).collect()
    }

    /// The field's values, given those of its column.
    pub fn values(&self, column: &ArrayRef) -> ArrayRef {
        self.inside.iter().fold(column, |array, at| array.as_struct().column(*at)).clone()
    }
}
