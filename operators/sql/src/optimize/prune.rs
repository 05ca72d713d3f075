//! Drops the columns that nothing reads, and the operators that only compute such columns.

use std::collections::HashSet;

use crate::relation::{Operator, Origin, Relation, RelationalPlan};

type Needed = HashSet<String>;

fn all_of(relation: &Relation) -> Needed {
    relation.fields.iter().map(|field| field.name().clone()).collect()
}

/// Afterwards a relation's `fields` are only those that are read above it.
pub fn prune(RelationalPlan { mut root, mut shared }: RelationalPlan) -> RelationalPlan {
    let (mut of_shared, all) = (vec![Needed::new(); shared.len()], all_of(&root));
    keep(&mut root, all, &mut of_shared);
    for relation in shared.iter_mut().rev() {
        keep(relation, of_shared.pop().unwrap_or_default(), &mut of_shared);
    }
    RelationalPlan { root, shared }
}

fn keep(relation: &mut Relation, mut needed: Needed, of_shared: &mut [Needed]) {
    let (Relation { operator, inputs, fields }, mut is_idle) = (&mut *relation, false);
    fields.retain(|field| needed.contains(field.name()));
    match operator {
        Operator::Read(origin, columns) => {
            columns.retain(|(field, _)| needed.contains(field.name()));
            if let Origin::Shared(nth) = origin {
                of_shared[*nth].extend(columns.iter().map(|(_, source)| source.clone()));
            }
        }
        Operator::Extend(values) => {
            values.retain(|(field, _)| needed.contains(field.name()));
            is_idle = values.is_empty();
        }
        Operator::Window(window) => {
            window.calls.retain(|(field, _)| needed.contains(field.name()));
            is_idle = window.calls.is_empty() && !window.is_first_only;
        }
        Operator::Project(values) => {
            values.retain(|(field, _)| needed.contains(field.name()));
            needed.clear();
        }
        Operator::Aggregate { calls, .. } => {
            calls.retain(|(field, _)| needed.contains(field.name()));
            needed.clear();
        }
        Operator::Recursive { .. } => needed = all_of(&inputs[0]),
        _ => {}
    }
    if is_idle {
        *relation = inputs[0].take();
        return keep(relation, needed, of_shared);
    }
    needed.extend(operator.expressions().into_iter().flat_map(|expr| expr.column_refs()).map(|own| own.name.clone()));
    for input in inputs {
        let own =
            input.fields.iter().map(|field| field.name()).filter(|name| needed.contains(*name)).cloned().collect();
        keep(input, own, of_shared);
    }
}
