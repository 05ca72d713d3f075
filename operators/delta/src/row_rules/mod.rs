//! What a table demands of its rows, and fills in for them: constraints, invariants, generated columns and defaults.
//!
//! Most rules are applied to the input, by [`RowRules::apply`]. A rule that reads a value which the input does not have
//! yet must wait for the commit: that is the value of an identity column, or one that a row keeps from the row that it
//! replaces. [`RowRules::apply_late`] applies those.

mod input;
mod rule;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef, Fields};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::field_rules;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::schema::{position, same_name, type_name};
use differential_deltalake_core::row::table_layout::TableLayout;

use self::rule::Rule;
pub use self::rule::Violation;

pub struct RowRules {
    /// The columns that the rules were made for.
    fields: Fields,
    /// By column. A default that is not supported is an error only for an input that needs it.
    defaults: Vec<(usize, Result<Rule>)>,
    generated: Vec<(usize, Rule)>,
    conditions: Vec<Rule>,
}

impl RowRules {
    /// Refuses a table with a rule that cannot be evaluated exactly as Spark does.
    pub fn new(layout: &TableLayout) -> Result<Self> {
        let (table_spec, fields) = (&layout.table_spec, layout.table.fields());
        let of_columns = |rules: Vec<(String, String)>, what: &'static str, remedy: &'static str| {
            rules.into_iter().filter_map(move |(name, sql)| {
                let at = position(fields, &name)?;
                let name = format!("the {what} `{}`", fields[at].name());
                Some((at, Rule::new(layout, name, sql, fields[at].data_type(), remedy)))
            })
        };
        let constraints = table_spec.constraints.iter().map(|(name, sql)| {
            let remedy = "for a new table, write it another way or give its columns their types with `schema`, and for \
                          an existing one, have Spark run `ALTER TABLE … DROP CONSTRAINT`";
            Rule::new(layout, format!("the constraint `{name}`"), sql.clone(), &DataType::Boolean, remedy)
        });
        const NEW_TABLE: &str = "write to a new table, and have Spark merge that into this one";
        let invariants = field_rules::invariants(&table_spec.schema).into_iter().map(|(path, sql)| {
            Rule::new(layout, format!("the invariant of `{path}`"), sql, &DataType::Boolean, NEW_TABLE)
        });
        let generated = of_columns(field_rules::generated(&table_spec.schema), "generated column", NEW_TABLE);
        Ok(Self {
            fields: fields.clone(),
            defaults: of_columns(field_rules::defaults(&table_spec.schema), "default of", "give the input that column")
                .collect(),
            generated: generated.map(|(at, rule)| Ok((at, rule?))).collect::<Result<_>>()?,
            conditions: constraints.chain(invariants).collect::<Result<_>>()?,
        })
    }

    /// The rules for the same table with more or wider columns. A wider type could change what a rule means for the rows
    /// that are stored, so it is refused, as Spark does.
    pub fn evolve(&self, layout: &TableLayout) -> Result<Self> {
        let conditions = self.conditions.iter().map(|rule| (None, rule));
        for (own, rule) in self.generated.iter().map(|(at, rule)| (Some(at), rule)).chain(conditions) {
            let is_retyped = |old: &&FieldRef| {
                let new = position(layout.table.fields(), old.name()).map(|at| layout.table.field(at).data_type());
                new.is_some_and(|new| !keeps_types(old.data_type(), new))
            };
            if let Some(old) = rule.columns().iter().chain(own).map(|at| &self.fields[*at]).find(is_retyped) {
                let (name, type_) = (old.name(), type_name(old.data_type()));
                bail!(Schema, "`{name}` cannot be widened, because {rule} depends on it; convert the input to {type_}");
            }
        }
        Self::new(layout)
    }

    pub fn is_empty(&self) -> bool {
        self.defaults.is_empty() && self.generated.is_empty() && self.conditions.is_empty()
    }

    /// A column's default, as one row. `None` if it has none.
    pub fn default_of(&self, column: &str) -> Option<Result<ArrayRef>> {
        let (_, rule) = self.defaults.iter().find(|(at, _)| same_name(self.fields[*at].name(), column))?;
        Some(rule.as_ref().map_err(Clone::clone).and_then(|rule| rule.constant(self.fields.len(), 1)))
    }

    /// Applies the rules that had to wait to complete rows, which have all the table's `columns`.
    pub fn apply_late(&self, layout: &Layout, columns: &mut [ArrayRef]) -> Result<()> {
        let mut violations = Vec::new();
        for (at, rule) in self.generated.iter().filter(|(_, rule)| self.is_late(layout, rule)) {
            columns[*at] = rule.generate(layout, *at, columns, &mut violations);
        }
        for rule in self.conditions.iter().filter(|rule| self.is_late(layout, rule)) {
            rule.check(layout, columns, &mut violations);
        }
        violations.first().map_or(Ok(()), |Violation { row, cause }| {
            let row = layout.describe_values(layout.identity.iter().copied(), columns, *row);
            Err(error!(Data, "the row with {row} {cause}; correct it"))
        })
    }

    pub fn has_late_rules(&self, layout: &Layout) -> bool {
        self.generated.iter().map(|(_, rule)| rule).chain(&self.conditions).any(|rule| self.is_late(layout, rule))
    }

    /// The columns that a rule reads, itself or through generated columns.
    fn sources(&self, rule: &Rule) -> Vec<usize> {
        let through = self.generated.iter().filter(|(at, _)| rule.columns().contains(at));
        through.flat_map(|(_, own)| own.columns()).chain(rule.columns()).copied().collect()
    }

    fn is_late(&self, layout: &Layout, rule: &Rule) -> bool {
        let is_given_late = |at: usize| layout.is_identity_column(at) || kept_in(layout, at).next().is_some();
        layout.checks_all_at_commit() || self.sources(rule).into_iter().any(is_given_late)
    }

    /// The violations among stored rows, which have all the table's `columns`.
    pub fn check_stored(&self, layout: &TableLayout, columns: &[ArrayRef]) -> Vec<Violation> {
        let mut violations = Vec::new();
        for (at, rule) in &self.generated {
            let values = rule.evaluate(layout, columns, &mut violations);
            rule.compare(layout, (*at, &values), columns, |_| true, &mut violations);
        }
        for rule in &self.conditions {
            rule.check(layout, columns, &mut violations);
        }
        violations
    }
}

/// Whether all of `old` has its type in `new`, which may have more fields.
fn keeps_types(old: &DataType, new: &DataType) -> bool {
    match (old, new) {
        (DataType::Struct(old), DataType::Struct(new)) => {
            old.iter().zip(new).all(|(old, new)| keeps_types(old.data_type(), new.data_type()))
        }
        (DataType::List(_), DataType::List(_)) | (DataType::Map(..), DataType::Map(..)) => true,
        _ => old == new,
    }
}

/// The paths of a column's fields that a row keeps from the row that it replaces.
fn kept_in(layout: &Layout, column: usize) -> impl Iterator<Item = &String> {
    let name = layout.table.field(column).name().to_lowercase();
    let is_inside =
        move |path: &&String| path.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    layout.kept_fields.iter().filter(is_inside)
}
