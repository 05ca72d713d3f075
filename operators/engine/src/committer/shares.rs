//! Divides work among workers.

use std::cmp::Reverse;

/// Divides `items` into `count` shares of about equal weight.
pub fn shares<T>(mut items: Vec<T>, count: usize, weight: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let mut shares: Vec<_> = (0..count).map(|_| (0, Vec::new())).collect();
    if count > 1 {
        items.sort_by_key(|item| Reverse(weight(item)));
    }
    for item in items {
        let (sum, share) = shares.iter_mut().min_by_key(|(sum, _)| *sum).expect("there is a share");
        *sum += weight(&item);
        share.push(item);
    }
    shares.into_iter().map(|(_, share)| share).collect()
}
