//! A plan as text: one line for each operator, above its inputs, with what it keeps in memory.

use std::fmt::Write;

use datafusion_common::{Column, ScalarValue};
use datafusion_expr::Expr;
use differential_deltalake_connectors::is_text_column;

use super::{Function, JoinKind, Named, Operator, Origin, Partitions, Relation, RelationalPlan, replace, shown};
use crate::sorted::keeps_only_least;

fn name(column: &str) -> String {
    if is_text_column(column) { format!("the text of {}", shown(column)) } else { shown(column).into() }
}

fn text(expr: &Expr) -> String {
    let plain = replace(expr.clone(), |node| {
        Some(Expr::Column(Column::from_name(match node {
            Expr::Column(column) => name(&column.name),
            Expr::Literal(ScalarValue::Utf8(Some(text)), _) => format!("'{text}'"),
            Expr::Literal(value, _) => value.to_array().ok().and_then(|own| {
                let null = arrow::util::display::FormatOptions::new().with_null("NULL");
                Some(arrow::util::display::ArrayFormatter::try_new(&own, &null).ok()?.value(0).to_string())
            })?,
            _ => return None,
        })))
    });
    plain.schema_name().to_string()
}

fn list(items: impl IntoIterator<Item = String>, separator: &str) -> String {
    items.into_iter().collect::<Vec<_>>().join(separator)
}

/// Some words and then the items, or nothing if there are none.
fn clause(words: &str, items: impl IntoIterator<Item = String>, separator: &str) -> String {
    Some(list(items, separator)).filter(|all| !all.is_empty()).map(|all| format!(" {words} {all}")).unwrap_or_default()
}

fn value((field, value): &Named<Expr>) -> String {
    let (name, value) = (name(field.name()), text(value));
    if name == value { name } else { format!("{value} AS {name}") }
}

fn call(function: Function, argument: &Expr) -> String {
    format!("{function:?}({})", text(argument))
}

fn partitions(Partitions { keys, order, .. }: &Partitions) -> String {
    let order = order.iter().map(|own| format!("{}{}", text(&own.expr), if own.asc { "" } else { " DESC" }));
    clause("for each", keys.iter().map(text), ", ") + &clause("by", order, ", ")
}

struct Explainer<'a> {
    /// Each input's name, and whether it is append-only.
    inputs: &'a [(&'a str, bool)],
    text: String,
}

impl RelationalPlan {
    pub fn explain(&self, inputs: &[(&str, bool)]) -> String {
        let mut explainer = Explainer { inputs, text: String::new() };
        explainer.add(&self.root, 1);
        for (nth, shared) in self.shared.iter().enumerate() {
            _ = writeln!(explainer.text, "  Shared {}, which is computed once", nth + 1);
            explainer.add(shared, 2);
        }
        explainer.text
    }
}

impl Explainer<'_> {
    fn add(&mut self, relation: &Relation, depth: usize) {
        let memory = self.memory(relation).map(|own| format!("  [keeps {own}]")).unwrap_or_default();
        _ = writeln!(self.text, "{}{}{memory}", "  ".repeat(depth), self.describe(&relation.operator));
        for input in &relation.inputs {
            self.add(input, depth + 1);
        }
    }

    fn describe(&self, operator: &Operator) -> String {
        match operator {
            Operator::Read(origin, columns) => {
                let origin = match origin {
                    Origin::Input(nth) => self.inputs[*nth].0.into(),
                    Origin::Shared(nth) => format!("shared {}", nth + 1),
                    Origin::WorkTable(_) => "the recursion's rows".into(),
                };
                format!("Read {origin} ({})", list(columns.iter().map(|(_, source)| name(source)), ", "))
            }
            Operator::Start => "One row".into(),
            Operator::Values(_, rows) => format!("Values, {} rows", rows.len()),
            Operator::Filter(conditions) => format!("Filter {}", list(conditions.iter().map(text), " AND ")),
            Operator::Extend(values) => format!("Compute {}", list(values.iter().map(value), ", ")),
            Operator::Project(values) => format!("Select {}", list(values.iter().map(value), ", ")),
            Operator::Unnest { list, .. } => format!("Unnest {}", text(list)),
            Operator::Repeat(count) => format!("Repeat each row {} times", text(count)),
            Operator::Union => "Union".into(),
            Operator::Join(kind, conditions) => {
                let kind = match kind {
                    JoinKind::Inner => "Inner",
                    JoinKind::Left => "Left",
                    JoinKind::Full => "Full",
                    JoinKind::Semi => "Semi",
                    JoinKind::Anti => "Anti",
                    JoinKind::Mark(_) => "Mark",
                };
                format!("{kind} join{}", clause("on", conditions.iter().map(text), " AND "))
            }
            Operator::Aggregate { keys, calls } => {
                let calls = calls.iter().map(|(_, own)| call(own.function, &own.argument));
                format!("Group{}{}", clause("by", keys.iter().map(value), ", "), clause("with", calls, ", "))
            }
            Operator::Window(window) => {
                let calls = window.calls.iter().map(|(_, own)| call(own.function, &own.argument));
                format!("Window{}{}", partitions(&window.partitions), clause("with", calls, ", "))
            }
            Operator::TopK(own, _, limit) => format!("Top {limit}{}", partitions(own)),
            Operator::Recursive { .. } => "Recursion".into(),
        }
    }

    fn is_append_only(&self, relation: &Relation) -> bool {
        let retracts = |node: &Relation| match node.operator {
            Operator::Read(Origin::Input(nth), _) => !self.inputs[nth].1,
            Operator::Read(..) | Operator::TopK(..) => true,
            _ => false,
        };
        !relation.holds_state() && !relation.nodes().any(retracts)
    }

    fn memory(&self, Relation { operator, inputs, .. }: &Relation) -> Option<String> {
        let rows = |input: &Relation| format!("({})", list(input.fields.iter().map(|own| name(own.name())), ", "));
        Some(match operator {
            Operator::Join(..) => format!("all rows of {} and of {}", rows(&inputs[0]), rows(&inputs[1])),
            Operator::Aggregate { calls, .. } => {
                let values = calls.iter().filter(|(_, own)| {
                    own.is_distinct || (own.function.is_min_or_max() && !self.is_append_only(&inputs[0]))
                });
                let values = values.map(|(_, own)| text(&own.argument));
                format!("one entry for each group{}", clause("and the distinct values of", values, ", "))
            }
            Operator::TopK(_, function, limit)
                if keeps_only_least(*function, *limit) && self.is_append_only(&inputs[0]) =>
            {
                "only the rows that it gives".into()
            }
            Operator::TopK(..) => format!("all rows of {}", rows(&inputs[0])),
            Operator::Window(_) => format!("all rows of {}, and computes a changed partition again", rows(&inputs[0])),
            Operator::Recursive { .. } => "the rows of every level".into(),
            _ => return None,
        })
    }
}
