//! Size limits for the constructs that DataFusion plans in more than linear time.

use std::collections::HashMap;
use std::ops::ControlFlow;

use differential_deltalake_core::error::{Result, bail};
use sqlparser::ast::{
    Expr, GroupByExpr, Query, Select, SelectItem, TableFactor, Value, Visit, Visitor, visit_expressions,
};
use sqlparser::tokenizer::Location;

use crate::statement::describe_location;
use crate::translate::aggregates::is_aggregate;

const MAX_SIZE: Size = Size { tables: 1024, terms: 1_000_000, column_pairs: 10_000_000 };

/// A string literal or a name counts as one more term for every this many bytes.
const BYTES_PER_TERM: usize = 32;

/// A column of a SELECT that groups takes about this many times as long to plan as any other column.
const GROUPED_COLUMN_WEIGHT: usize = 3;

#[derive(Clone, Copy, Default)]
struct Size {
    /// The tables and subqueries in FROM.
    tables: usize,
    /// The terms of expressions, each counted once for every operator or call around it.
    terms: usize,
    /// The square of each SELECT's number of columns.
    column_pairs: usize,
}

impl Size {
    fn combine(&mut self, other: Self, by: fn(usize, usize) -> usize) {
        self.tables = by(self.tables, other.tables);
        self.terms = by(self.terms, other.terms);
        self.column_pairs = by(self.column_pairs, other.column_pairs);
    }

    fn add(&mut self, other: Self) {
        self.combine(other, usize::saturating_add);
    }

    /// Describes the limit that this size exceeds, if any.
    fn excess(self) -> Option<String> {
        if self.tables > MAX_SIZE.tables {
            Some(format!("more than {} tables", MAX_SIZE.tables))
        } else if self.terms > MAX_SIZE.terms {
            Some(format!("more than {} terms, with each counted for every operator or call around it", MAX_SIZE.terms))
        } else {
            (self.column_pairs > MAX_SIZE.column_pairs).then(|| "too many columns in its SELECTs".into())
        }
    }
}

#[derive(Default)]
struct OpenSelect {
    /// The columns that `*` expands to. An input counts as one, because its width is not part of the statement's size.
    columns: usize,
    aggregates: usize,
}

/// Measures a query as the planner expands it: with a copy of a WITH query or of a result's expression for each use.
#[derive(Default)]
struct Measure {
    size: Size,
    depth: usize,
    /// For each query being visited: the size before it, and the names of its WITH queries that are still to come.
    queries: Vec<(Size, Vec<String>)>,
    selects: Vec<OpenSelect>,
    /// The columns of the SELECT that ended last.
    columns: usize,
    /// The size and the number of columns of each WITH query. If several have one name, the largest values count.
    with_queries: HashMap<String, (Size, usize)>,
}

type Measured = ControlFlow<String>;

impl Visitor for Measure {
    type Break = String;

    fn pre_visit_query(&mut self, query: &Query) -> Measured {
        let names = query.with.iter().flat_map(|with| &with.cte_tables).map(|own| own.alias.name.value.to_lowercase());
        self.queries.push((std::mem::take(&mut self.size), names.rev().collect()));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> Measured {
        let own = std::mem::replace(&mut self.size, self.queries.pop().map(|(before, _)| before).unwrap_or_default());
        match self.queries.last_mut().and_then(|(_, names)| names.pop()) {
            Some(name) => {
                let (size, columns) = self.with_queries.entry(name).or_default();
                size.combine(own, usize::max);
                *columns = self.columns.max(*columns);
            }
            None => self.size.add(own),
        }
        // Check every query on its own, because a WITH query is planned even if it is never used.
        own.excess().map_or(ControlFlow::Continue(()), ControlFlow::Break)
    }

    fn pre_visit_select(&mut self, select: &Select) -> Measured {
        self.selects.push(OpenSelect::default());
        let (mut aliases, mut results) = (HashMap::new(), Vec::new());
        for item in &select.projection {
            let mut measure = Self::default();
            item.visit(&mut measure)?;
            results.push(measure.size);
            if let SelectItem::ExprWithAlias { alias, .. } = item {
                aliases.insert(alias.value.to_lowercase(), measure.size);
            }
        }
        for key in group_keys(select) {
            if let Expr::Value(position) = key
                && let Ok(position @ 1..) = position.to_string().parse::<usize>()
            {
                self.size.add(results.get(position - 1).copied().unwrap_or_default());
            }
        }
        let mut count_use = |expr: &Expr| {
            if let Expr::Identifier(name) = expr {
                self.size.add(aliases.get(&name.value.to_lowercase()).copied().unwrap_or_default());
            }
            ControlFlow::Continue(())
        };
        visit_expressions(&select.group_by, &mut count_use)?;
        visit_expressions(&select.having, &mut count_use)
    }

    fn post_visit_select(&mut self, select: &Select) -> Measured {
        let OpenSelect { columns, aggregates } = self.selects.pop().unwrap_or_default();
        let is_all = |item: &SelectItem| matches!(item, SelectItem::Wildcard(_));
        let has_wildcard = select.projection.is_empty()
            || select.projection.iter().any(|item| is_all(item) || matches!(item, SelectItem::QualifiedWildcard(..)));
        let written = select.projection.iter().filter(|item| !is_all(item)).count();
        self.columns = written.saturating_add(if has_wildcard { columns } else { 0 });
        let grouped = aggregates + group_keys(select).len();
        let is_aggregation = grouped > 0 || matches!(select.group_by, GroupByExpr::All(_));
        let counted =
            if is_aggregation { self.columns.max(grouped).saturating_mul(GROUPED_COLUMN_WEIGHT) } else { self.columns };
        self.size.add(Size { column_pairs: counted.saturating_mul(counted), ..Size::default() });
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &TableFactor) -> Measured {
        let (size, columns) = match factor {
            TableFactor::Table { name, .. } => {
                let name = name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.to_lowercase());
                name.and_then(|name| self.with_queries.get(&name).copied()).unwrap_or((Size::default(), 1))
            }
            TableFactor::Derived { .. } => (Size::default(), self.columns),
            _ => return ControlFlow::Continue(()),
        };
        self.size.add(Size { tables: size.tables.saturating_add(1), ..size });
        if let Some(select) = self.selects.last_mut() {
            select.columns = select.columns.saturating_add(columns);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> Measured {
        let bytes = match expr {
            Expr::Value(value) if let Value::SingleQuotedString(text) = &value.value => text.len(),
            Expr::Identifier(name) => name.value.len(),
            _ => 0,
        };
        if let (Expr::Function(function), Some(select)) = (expr, self.selects.last_mut()) {
            select.aggregates += usize::from(is_aggregate(&function.name.to_string().to_lowercase()));
        }
        self.size.add(Size { terms: self.depth.saturating_mul(1 + bytes / BYTES_PER_TERM), ..Size::default() });
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &Expr) -> Measured {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

fn group_keys(select: &Select) -> &[Expr] {
    if let GroupByExpr::Expressions(keys, _) = &select.group_by { keys } else { &[] }
}

pub fn check_size(query: &Query, at: Location) -> Result<()> {
    match query.visit(&mut Measure::default()) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(excess) => bail!(
            Options,
            "{}: with a copy of each WITH query and alias where it is used, the query has {excess}; keep a part in a \
             table of its own, with an earlier INSERT",
            describe_location(at)
        ),
    }
}
