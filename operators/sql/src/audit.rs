//! Checks a query's syntax tree before its inputs are known: whether it is supported, and whether it holds state.

use std::ops::ControlFlow;

use datafusion_common::utils::datafusion_strsim::levenshtein;
use differential_deltalake_core::error::{Error, error, suggestion};
use sqlparser::ast::*;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, TokenWithSpan};

use crate::limits::check_size;
use crate::statement::{describe_location, is_keyword};
use differential_deltalake_expressions::functions::{FUNCTIONS, VOLATILE};

pub const AGGREGATES: [&str; 5] = ["count", "sum", "avg", "min", "max"];

/// The limit on an expression's depth, and on the numbers of tables and SELECTs. Each bounds a recursion.
const MAX_DEPTH: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct QueryProperties {
    pub holds_state: bool,
    pub drops_rows: bool,
    pub has_wildcard: bool,
    /// The aliases of results, in their original letter case.
    pub aliases: Vec<String>,
    /// Every name in a FROM, in lower case.
    pub relations: Vec<(String, Location)>,
}

struct Audit<'a> {
    tokens: &'a [TokenWithSpan],
    properties: QueryProperties,
    depth: usize,
    selects: usize,
}

type Checked = ControlFlow<Error>;

pub fn audit(query: &Query, tokens: &[TokenWithSpan]) -> differential_deltalake_core::error::Result<QueryProperties> {
    let mut audit = Audit { tokens, properties: QueryProperties::default(), depth: 0, selects: 0 };
    query.visit(&mut audit).break_value().map_or(Ok(()), Err)?;
    check_size(query, tokens[0].span.start).map(|()| audit.properties)
}

/// Functions of Spark or DuckDB that are not offered, with what to write instead.
const REPLACEMENTS: &[(&[&str], &str)] = &[
    (&["strftime"], "`to_char(time, pattern)`"),
    (&["strptime"], "`to_timestamp(text, pattern)`"),
    (&["last_day"], "`CAST(date_trunc('month', day) + INTERVAL '1' MONTH AS date) - 1`"),
    (&["year", "quarter", "month", "week", "day", "hour", "minute", "second"], "`extract(unit FROM time)`"),
    (&["dayofmonth", "dayofweek", "dayofyear", "weekday", "weekofyear", "epoch"], "`extract(unit FROM time)`"),
    (&["date_add", "dateadd", "date_sub", "add_months"], "`+` or `-` with an INTERVAL"),
    (&["date_diff", "datediff"], "`-`, which gives the days between two dates"),
    (&["unix_timestamp"], "`to_unixtime`"),
    (&["date"], "`CAST(value AS date)`"),
    (&["if", "iff"], "CASE"),
    (&["mod"], "`%`"),
    (&["len"], "`length`"),
    (&["lcase"], "`lower`"),
    (&["ucase"], "`upper`"),
    (&["ceiling"], "`ceil`"),
    (&["sign"], "`signum`"),
    (&["regexp_matches"], "`regexp_like`"),
    (&["regexp_extract"], "`regexp_replace` with a group"),
];

/// The advice for a function that is not offered. A function with a similar name is suggested only for a likely typo.
fn replacement(name: &str) -> String {
    if let Some((_, instead)) = REPLACEMENTS.iter().find(|(names, _)| names.contains(&name)) {
        return format!("use {instead}");
    }
    let max_edits = if name.len() < 6 { 1 } else { 2 };
    let offered = FUNCTIONS.keys().copied().chain(AGGREGATES);
    format!("use another{}", suggestion(name, offered.filter(|other| levenshtein(name, other) <= max_edits)))
}

impl Audit<'_> {
    /// Refuses a construct. `node` is the construct or the first thing after its `keyword`, and gives the position.
    fn refuse(&self, what: &str, keyword: Keyword, node: &impl Spanned, remedy: &str) -> Checked {
        let (span, named) = (node.span(), || {
            self.tokens
                .iter()
                .filter(|token| keyword != Keyword::NoKeyword && is_keyword(token, keyword))
                .map(|token| token.span.start)
        });
        let at = named().rfind(|at| *at <= span.start).or_else(|| named().find(|at| *at >= span.start));
        let at = at.or((span.start.line > 0).then_some(span.start)).unwrap_or(self.tokens[0].span.start);
        ControlFlow::Break(error!(Options, "{}: {what} is not supported; {remedy}", describe_location(at)))
    }

    /// Refuses the first of the `clauses` whose flag says that the query has it.
    fn refuse_any(&self, clauses: &[(bool, &str, Keyword)], node: &impl Spanned) -> Checked {
        let first = |keyword| {
            self.tokens.iter().find(|token| token.span.start >= node.span().start && is_keyword(token, keyword))
        };
        match clauses.iter().find(|(is_there, ..)| *is_there) {
            Some((_, what, keyword)) => match first(*keyword).filter(|_| *keyword != Keyword::NoKeyword) {
                Some(token) => self.refuse(what, *keyword, token, "leave it out"),
                None => self.refuse(what, *keyword, node, "leave it out"),
            },
            None => ControlFlow::Continue(()),
        }
    }

    fn body(&mut self, body: &SetExpr) -> Checked {
        match body {
            SetExpr::Select(_) | SetExpr::Query(_) => {}
            SetExpr::Values(_) => self.properties.holds_state = true,
            SetExpr::SetOperation { op: SetOperator::Union, set_quantifier, left, right } => {
                self.properties.holds_state |= !matches!(set_quantifier, SetQuantifier::All | SetQuantifier::AllByName);
                self.body(left)?;
                self.body(right)?;
            }
            SetExpr::SetOperation { op, right, .. } => {
                let keyword = if *op == SetOperator::Intersect { Keyword::INTERSECT } else { Keyword::EXCEPT };
                self.refuse(&op.to_string(), keyword, &**right, "use a join")?;
            }
            other => self.refuse(
                other.to_string().split(' ').next().unwrap_or_default(),
                Keyword::NoKeyword,
                other,
                "use SELECT",
            )?,
        }
        ControlFlow::Continue(())
    }

    fn joins(&mut self, from: &TableWithJoins) -> Checked {
        use JoinOperator::*;
        self.properties.holds_state |= !from.joins.is_empty();
        if let TableFactor::NestedJoin { table_with_joins, .. } = &from.relation {
            self.joins(table_with_joins)?;
        }
        for join in &from.joins {
            if let TableFactor::NestedJoin { table_with_joins, .. } = &join.relation {
                self.joins(table_with_joins)?;
            }
            if !matches!(
                join.join_operator,
                Join(_) | Inner(_) | Left(_) | LeftOuter(_) | Right(_) | RightOuter(_) | FullOuter(_) | CrossJoin(_)
            ) {
                let text = join.to_string();
                let words = text
                    .split_whitespace()
                    .take_while(|word| !["JOIN", "APPLY"].contains(word))
                    .collect::<Vec<_>>()
                    .join(" ");
                self.refuse(
                    &format!("the {words} join"),
                    Keyword::JOIN,
                    &join.relation,
                    "use an inner, left, right or full join",
                )?;
            }
        }
        ControlFlow::Continue(())
    }

    fn function(&mut self, function: &Function) -> Checked {
        let (name, here) = (function.name.to_string().to_lowercase(), Keyword::NoKeyword);
        let list = if let FunctionArguments::List(list) = &function.args { Some(list) } else { None };
        if function.over.is_some() {
            self.refuse(
                &format!("the window function {name}(…) OVER"),
                here,
                &function.name,
                "use GROUP BY and a join",
            )?;
        } else if !function.within_group.is_empty() || list.is_some_and(|list| !list.clauses.is_empty()) {
            self.refuse(&format!("an ordered {name}(…)"), here, &function.name, "leave the order out")?;
        } else if AGGREGATES.contains(&&*name) {
            self.properties.holds_state = true;
            if list.is_some_and(|list| list.args.len() > 1) {
                self.refuse(&format!("{name} of several arguments"), here, &function.name, "give it one")?;
            }
        } else if VOLATILE.contains(&&*name) {
            self.refuse(
                &format!("the function {name}"),
                here,
                &function.name,
                "a row must give the same result each time, so use a literal",
            )?;
        } else if !FUNCTIONS.contains_key(&*name) {
            let is_aggregate = datafusion_functions_aggregate::all_default_aggregate_functions()
                .iter()
                .any(|other| other.name() == name || other.aliases().contains(&name));
            let remedy = if is_aggregate {
                "the aggregates are count, sum, avg, min and max".into()
            } else {
                replacement(&name)
            };
            self.refuse(&format!("the function {name}"), here, &function.name, &remedy)?;
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for Audit<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> Checked {
        const UNORDERED: &str = "a table's rows have no order, so leave it to the reader";
        if let Some(order) = &query.order_by {
            self.refuse("ORDER BY", Keyword::ORDER, order, UNORDERED)?;
        }
        match &query.limit_clause {
            Some(offset @ LimitClause::LimitOffset { limit: None, .. }) => {
                self.refuse("OFFSET", Keyword::OFFSET, offset, UNORDERED)?
            }
            Some(limit) => self.refuse("LIMIT", Keyword::LIMIT, limit, UNORDERED)?,
            None => {}
        }
        let clauses = [
            (query.with.as_ref().is_some_and(|with| with.recursive), "WITH RECURSIVE", Keyword::RECURSIVE),
            (query.fetch.is_some(), "FETCH", Keyword::FETCH),
            (!query.locks.is_empty() || query.for_clause.is_some(), "FOR", Keyword::FOR),
            (query.settings.is_some(), "SETTINGS", Keyword::SETTINGS),
            (query.format_clause.is_some(), "FORMAT", Keyword::FORMAT),
            (!query.pipe_operators.is_empty(), "the pipe operator", Keyword::NoKeyword),
        ];
        self.refuse_any(&clauses, query)?;
        self.body(&query.body)
    }

    fn pre_visit_select(&mut self, select: &Select) -> Checked {
        let (groups, modifiers) = match &select.group_by {
            GroupByExpr::All(modifiers) => (true, modifiers),
            GroupByExpr::Expressions(keys, modifiers) => (!keys.is_empty(), modifiers),
        };
        self.selects += 1;
        let clauses = [
            (self.selects > MAX_DEPTH, "a query of more than 256 SELECTs", Keyword::SELECT),
            (matches!(select.distinct, Some(Distinct::On(_))), "DISTINCT ON", Keyword::DISTINCT),
            (select.top.is_some(), "TOP", Keyword::TOP),
            (select.into.is_some(), "SELECT INTO", Keyword::INTO),
            (!select.lateral_views.is_empty(), "LATERAL VIEW", Keyword::LATERAL),
            (select.prewhere.is_some(), "PREWHERE", Keyword::PREWHERE),
            (!select.connect_by.is_empty(), "CONNECT BY", Keyword::CONNECT),
            (!modifiers.is_empty(), "GROUP BY with ROLLUP, CUBE or TOTALS", Keyword::GROUP),
            (!select.cluster_by.is_empty(), "CLUSTER BY", Keyword::CLUSTER),
            (!select.distribute_by.is_empty(), "DISTRIBUTE BY", Keyword::DISTRIBUTE),
            (!select.sort_by.is_empty(), "SORT BY", Keyword::SORT),
            (!select.named_window.is_empty(), "WINDOW", Keyword::WINDOW),
            (select.qualify.is_some(), "QUALIFY", Keyword::QUALIFY),
        ];
        self.refuse_any(&clauses, &select.select_token.0)?;
        let properties = &mut self.properties;
        properties.holds_state |=
            groups || select.having.is_some() || select.from.len() != 1 || select.distinct == Some(Distinct::Distinct);
        properties.drops_rows |= select.selection.is_some();
        properties.has_wildcard |= select.projection.is_empty()
            || select
                .projection
                .iter()
                .any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
        let alias = |item: &SelectItem| {
            if let SelectItem::ExprWithAlias { alias, .. } = item { Some(alias.value.clone()) } else { None }
        };
        properties.aliases.extend(select.projection.iter().filter_map(alias));
        for item in &select.projection {
            if let SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) = item
                && (options.opt_ilike.is_some() || options.opt_rename.is_some() || options.opt_alias.is_some())
            {
                self.refuse("`*` with ILIKE, RENAME or an alias", Keyword::NoKeyword, item, "list the columns")?;
            }
        }
        select.from.iter().try_for_each(|from| self.joins(from))
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> Checked {
        let what = match factor {
            _ if self.properties.relations.len() >= MAX_DEPTH => "a query of more than 256 tables",
            TableFactor::Table { args: Some(_), .. }
            | TableFactor::Function { .. }
            | TableFactor::TableFunction { .. } => "a table function",
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => "TABLESAMPLE",
            TableFactor::Table { name, with_hints, partitions, version, .. } => match &name.0[..] {
                _ if !with_hints.is_empty() => "WITH (…) before the end of the statement",
                _ if !partitions.is_empty() || version.is_some() => "a table's PARTITION or version",
                [ObjectNamePart::Identifier(name)] => {
                    self.properties.relations.push((name.value.to_lowercase(), name.span.start));
                    return ControlFlow::Continue(());
                }
                _ => "a table's name with a schema",
            },
            TableFactor::Derived { lateral: true, .. } => "LATERAL",
            TableFactor::Derived { .. } | TableFactor::NestedJoin { .. } => return ControlFlow::Continue(()),
            TableFactor::UNNEST { .. } => "UNNEST",
            TableFactor::Pivot { .. } => "PIVOT",
            TableFactor::Unpivot { .. } => "UNPIVOT",
            _ => "this kind of table",
        };
        self.refuse(what, Keyword::NoKeyword, factor, "use the name of an input, or a subquery")
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> Checked {
        const JOIN: &str = "join with a subquery in FROM";
        self.depth += 1;
        match expr {
            _ if self.depth > MAX_DEPTH => self.refuse(
                "an expression more than 256 deep",
                Keyword::NoKeyword,
                &self.tokens[0],
                "use IN, or parentheses that halve it",
            ),
            Expr::Function(function) => self.function(function),
            Expr::Exists { subquery, .. } => self.refuse("EXISTS", Keyword::EXISTS, &**subquery, JOIN),
            Expr::InSubquery { subquery, .. } => self.refuse("IN with a subquery", Keyword::IN, &**subquery, JOIN),
            Expr::Subquery(subquery) => {
                self.refuse("a subquery in an expression", Keyword::NoKeyword, &**subquery, JOIN)
            }
            Expr::AnyOp { .. } | Expr::AllOp { .. } => {
                self.refuse("a comparison with ANY or ALL", Keyword::NoKeyword, expr, "use IN, or a join")
            }
            Expr::BinaryOp { op: BinaryOperator::DuckIntegerDivide, .. } => {
                self.refuse("the operator //", Keyword::NoKeyword, expr, "write `CAST(a / b AS bigint)`")
            }
            Expr::Rollup(_) => self.refuse("ROLLUP", Keyword::ROLLUP, expr, "use UNION ALL"),
            Expr::Cube(_) => self.refuse("CUBE", Keyword::CUBE, expr, "use UNION ALL"),
            Expr::GroupingSets(_) => self.refuse("GROUPING SETS", Keyword::GROUPING, expr, "use UNION ALL"),
            Expr::CompoundFieldAccess { access_chain, .. }
                if access_chain.iter().any(|step| matches!(step, AccessExpr::Subscript(_))) =>
            {
                self.refuse("a subscript", Keyword::NoKeyword, expr, "write `a.b` for a struct's field")
            }
            Expr::Array(_) => self.refuse("an array literal", Keyword::NoKeyword, expr, "use columns"),
            Expr::Value(ValueWithSpan { value: Value::Placeholder(_), .. }) => {
                self.refuse("a parameter", Keyword::NoKeyword, expr, "use a literal")
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> Checked {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}
