//! Column lineage for text: the input columns whose text ends up in a result.
//!
//! Schema inference must not read those columns as numbers if the result is a merge key, or `1.1` and `1.10` would
//! become one key. The analysis matches names alone, across all the `SELECT`s of a query.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, SelectItem, Visit, Visitor,
};

/// The functions that pass text through, each with the number of leading arguments whose text reaches the result.
const TEXT_FUNCTIONS: [(&str, usize); 11] = [
    ("btrim", 1),
    ("coalesce", usize::MAX),
    ("concat", usize::MAX),
    ("concat_ws", usize::MAX),
    ("left", 1),
    ("lower", 1),
    ("lpad", 1),
    ("replace", 1),
    ("right", 1),
    ("split_part", 1),
    ("upper", 1),
];

/// For each alias, the columns and aliases whose text it contains. All names are in lower case.
#[derive(Default)]
pub struct Lineage(HashMap<String, Vec<String>>);

fn collect_text_sources(expr: &Expr, names: &mut Vec<String>) {
    let mut pending = vec![expr];
    while let Some(expr) = pending.pop() {
        match expr {
            Expr::Identifier(name) => names.push(name.value.to_lowercase()),
            Expr::CompoundIdentifier(parts) => names.extend(parts.last().map(|name| name.value.to_lowercase())),
            Expr::Nested(inner) | Expr::Trim { expr: inner, .. } | Expr::Substring { expr: inner, .. } => {
                pending.push(inner)
            }
            Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => pending.extend([&**left, &**right]),
            Expr::Cast { expr, data_type, .. }
                if ["STRING", "TEXT", "CHAR"].iter().any(|name| data_type.to_string().contains(name)) =>
            {
                pending.push(expr)
            }
            Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }) => {
                let count = TEXT_FUNCTIONS
                    .iter()
                    .find(|(own, _)| name.to_string().eq_ignore_ascii_case(own))
                    .map_or(0, |own| own.1);
                for argument in list.args.iter().take(count) {
                    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(inner)) = argument {
                        pending.push(inner);
                    }
                }
            }
            _ => {}
        }
    }
}

impl Visitor for Lineage {
    type Break = ();

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { expr, alias } = item {
                collect_text_sources(expr, self.0.entry(alias.value.to_lowercase()).or_default());
            }
        }
        ControlFlow::Continue(())
    }
}

impl Lineage {
    /// `columns` are the names that `INSERT INTO table (…)` gives the results.
    pub fn of(query: &ast::Query, columns: &[String]) -> Self {
        let mut lineage = Self::default();
        _ = query.visit(&mut lineage);
        for (column, item) in
            columns.iter().zip(query.body.as_select().into_iter().flat_map(|select| &select.projection))
        {
            if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
                collect_text_sources(expr, lineage.0.entry(column.to_lowercase()).or_default());
            }
        }
        lineage
    }

    pub fn texts_in(&self, result: &str) -> Vec<String> {
        let (mut pending, mut visited, mut inputs) = (vec![result.to_lowercase()], BTreeSet::new(), Vec::new());
        while let Some(name) = pending.pop() {
            let parts = self.0.get(&name);
            if visited.insert(name.clone()) {
                pending.extend(parts.into_iter().flatten().cloned());
                inputs.extend(parts.is_none_or(|parts| parts.contains(&name)).then_some(name));
            }
        }
        inputs
    }
}
