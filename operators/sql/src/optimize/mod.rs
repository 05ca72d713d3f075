//! Makes a plan cheaper without changing its rows or its errors: an expression that can fail is never moved.

mod join_order;
mod prune;
mod pushdown;
mod sizes;

use datafusion_common::Result;

pub use self::pushdown::is_inner_join;
use self::sizes::Sizes;
use crate::relation::RelationalPlan;

/// `input_bytes` has the size of each input, or is empty. The same sizes always give the same plan.
pub fn optimize(plan: RelationalPlan, input_bytes: &[u64]) -> Result<RelationalPlan> {
    let (mut sizes, mut shared) = (Sizes::new(input_bytes), Vec::new());
    for relation in plan.shared {
        let relation = pushdown::push(relation, Vec::new(), &sizes)?;
        sizes.add_shared(&relation);
        shared.push(relation);
    }
    let root = pushdown::push(plan.root, Vec::new(), &sizes)?;
    Ok(prune::prune(RelationalPlan { root, shared }))
}
