//! Rewrites DataFusion's initial logical plan into the plan that is compiled.
//!
//! DataFusion's type coercion, simplifier and filter pushdown are not used. They lose digits and years, drop casts that
//! round, and move a division in front of the CASE, subquery or join that guards it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion_expr::utils::{conjunction, grouping_set_to_exprlist, split_conjunction_owned};
use datafusion_expr::{
    Aggregate, Expr, ExprSchemable, Filter, Join, JoinType, LogicalPlan, Projection, Union, Values, cast, lit,
};
use datafusion_optimizer::{Optimizer, OptimizerContext};

use crate::number_texts::{self, WantsText, carry_texts};
use differential_deltalake_expressions::bind::bind;
use differential_deltalake_expressions::types::common;

/// The search for join keys in WHERE takes time in the fourth power of the number of joins. Above `FEW_JOINS` it runs
/// only if some join has no keys, and above `MAX_JOINS` such a query is refused.
const FEW_JOINS: usize = 16;
const MAX_JOINS: usize = 48;

pub fn rewrite(plan: LogicalPlan, wants_text: WantsText) -> Result<LogicalPlan> {
    let optimize = |plan, names: &[&str]| {
        let rules = Optimizer::new().rules.into_iter().filter(|rule| names.contains(&rule.name()));
        Optimizer::with_rules(rules.collect()).optimize(plan, &OptimizerContext::new(), |_, _| {})
    };
    let plan = plan.transform_up(|plan| coerce_types(carry_texts(plan)?).map(Transformed::yes))?.data;
    let plan = number_texts::results(plan, wants_text)?;
    let plan = optimize(plan, &["replace_distinct_aggregate", "extract_equijoin_predicate"])?;
    let (mut joins, mut lacks_keys) = (0, false);
    plan.apply(|node| {
        if let LogicalPlan::Join(join @ Join { join_type: JoinType::Inner, .. }) = node {
            (joins, lacks_keys) = (joins + 1, lacks_keys || join.on.is_empty());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let plan = match (joins, lacks_keys) {
        (..=FEW_JOINS, _) | (..=MAX_JOINS, true) => {
            optimize(plan, &["extract_equijoin_predicate", "eliminate_cross_join"])?
        }
        (_, false) => plan,
        (_, true) => return plan_err!("with more than {MAX_JOINS} inner joins, each needs an equality in its ON"),
    };
    optimize(plan.transform_down(push_conditions)?.data, &["optimize_projections"])
}

/// Gives each column of a UNION or of VALUES the common type of its parts, and recomputes the schemas of other nodes.
fn coerce_types(plan: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Union(union) => coerce_union(union),
        LogicalPlan::Values(values) => coerce_values(values),
        // DataFusion's schema has a repeated group key once, but its list of keys keeps the repetition.
        LogicalPlan::Aggregate(Aggregate { input, group_expr, aggr_expr, .. }) => {
            let keys = grouping_set_to_exprlist(&group_expr)?.into_iter().cloned().collect();
            Aggregate::try_new(input, keys, aggr_expr).map(LogicalPlan::Aggregate)
        }
        // A filter keeps the optimizer from merging two projections, which could give expressions deeper than any
        // limit.
        LogicalPlan::Projection(outer) if matches!(*outer.input, LogicalPlan::Projection(_)) => {
            Projection::try_new(outer.expr, filtered(outer.input, vec![lit(true)])?).map(LogicalPlan::Projection)
        }
        other => other.recompute_schema(),
    }
}

fn with_types(schema: &DFSchema, types: &[DataType]) -> Result<Arc<DFSchema>> {
    let fields = schema.iter().zip(types).map(|((table, field), data_type)| {
        (table.cloned(), Arc::new(Field::new(field.name(), data_type.clone(), true)))
    });
    DFSchema::new_with_metadata(fields.collect(), Default::default()).map(Arc::new)
}

fn coerce_union(Union { inputs, schema }: Union) -> Result<LogicalPlan> {
    let column_type = |at| {
        let types = || inputs.iter().map(|input| input.schema().field(at).data_type());
        if types().any(DataType::is_string) && !types().any(DataType::is_temporal) {
            Ok(DataType::Utf8)
        } else {
            common(types())
        }
    };
    let types = (0..schema.fields().len()).map(column_type).collect::<Result<Vec<_>>>()?;
    let schema = with_types(&schema, &types)?;
    let coerced = |input: &Arc<LogicalPlan>| {
        let columns = input.schema().iter().zip(schema.iter()).map(|(own, (table, field))| {
            let value = Expr::Column(own.into());
            let value =
                if own.1.data_type() == field.data_type() { value } else { cast(value, field.data_type().clone()) };
            value.alias_qualified(table.cloned(), field.name())
        });
        Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(columns.collect(), input.clone())?)))
    };
    Ok(LogicalPlan::Union(Union { inputs: inputs.iter().map(coerced).collect::<Result<_>>()?, schema }))
}

fn coerce_values(Values { schema, mut values }: Values) -> Result<LogicalPlan> {
    for item in values.iter_mut().flatten() {
        *item = match std::mem::take(item) {
            // The planner has cast the items to a type of its own choice.
            Expr::Cast(cast) => *cast.expr,
            Expr::Literal(value, _) if value.is_null() => lit(ScalarValue::Null),
            other => other,
        };
    }
    let nothing = DFSchema::empty();
    let column_type =
        |at: usize| common(&values.iter().map(|row| row[at].get_type(&nothing)).collect::<Result<Vec<_>>>()?);
    let types = (0..schema.fields().len()).map(column_type).collect::<Result<Vec<_>>>()?;
    Ok(LogicalPlan::Values(Values { schema: with_types(&schema, &types)?, values }))
}

/// Whether no row can make an expression fail, so that it may be evaluated earlier than the query says.
fn cannot_fail(expr: &Expr, schema: &DFSchema) -> bool {
    bind(expr, schema).is_ok_and(|bound| !bound.can_fail())
}

/// The conjuncts of a condition in the order in which they are tested: first those that cannot fail.
pub fn conditions(condition: Expr, schema: &DFSchema) -> Vec<Expr> {
    let mut parts = split_conjunction_owned(condition);
    parts.sort_by_cached_key(|part| !cannot_fail(part, schema));
    parts
}

fn filtered(input: Arc<LogicalPlan>, parts: Vec<Expr>) -> Result<Arc<LogicalPlan>> {
    conjunction(parts).map_or(Ok(input.clone()), |condition| {
        Filter::try_new(condition, input).map(|filter| LogicalPlan::Filter(filter).into())
    })
}

/// Pushes each conjunct that cannot fail and reads only one side into that side, if `open` allows. Returns the others.
fn push_into(join: &mut Join, mut parts: Vec<Expr>, open: [bool; 2]) -> Result<Vec<Expr>> {
    for (side, _) in [&mut join.left, &mut join.right].into_iter().zip(open).filter(|(_, open)| *open) {
        let schema = side.schema().clone();
        let is_own = |part: &mut Expr| {
            part.any_column_refs()
                && part.column_refs().iter().all(|column| schema.has_column(column))
                && cannot_fail(part, &schema)
        };
        *side = filtered(side.clone(), parts.extract_if(.., is_own).collect())?;
    }
    Ok(parts)
}

/// Pushes filters below a join, so that the join's state holds fewer rows.
fn push_conditions(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (above, mut join) = match &plan {
        LogicalPlan::Filter(filter) if let LogicalPlan::Join(join) = &*filter.input => {
            (split_conjunction_owned(filter.predicate.clone()), join.clone())
        }
        LogicalPlan::Join(join) => (Vec::new(), join.clone()),
        _ => return Ok(Transformed::no(plan)),
    };
    let is_one_of = |outer: JoinType| [JoinType::Inner, outer].contains(&join.join_type);
    let (left, right) = (is_one_of(JoinType::Left), is_one_of(JoinType::Right));
    let own = join.filter.take().map(split_conjunction_owned).unwrap_or_default();
    join.filter = conjunction(push_into(&mut join, own, [right, left])?);
    let above = push_into(&mut join, above, [left, right])?;
    filtered(LogicalPlan::Join(join).into(), above).map(|plan| Transformed::yes(Arc::unwrap_or_clone(plan)))
}
