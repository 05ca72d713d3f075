//! Copy on write: the rewrites that delete rows without deletion vectors, or that keep the limit on them.

use super::job::{MAX_TASK_ROWS, RewriteTask};
use crate::message::LiveFile;

/// The small files of a group are merged along the way. A large file is rewritten alone, to keep its order and bounds.
pub fn plan_tasks(mut files: Vec<LiveFile>, target: u64) -> Vec<RewriteTask> {
    files.sort_by(|a, b| (&a.file.group, a.live_bytes()).cmp(&(&b.file.group, b.live_bytes())));
    let (mut tasks, mut bytes, mut rows) = (Vec::<RewriteTask>::new(), 0, 0);
    for live in files {
        (bytes, rows) = (bytes + live.live_bytes(), rows + live.file.rows);
        let fits =
            live.live_bytes() < target / 2 && bytes <= target && rows <= MAX_TASK_ROWS && !live.file.is_never_merged();
        match tasks
            .last_mut()
            .filter(|task| fits && !task[0].file.is_never_merged() && task[0].file.group == live.file.group)
        {
            Some(task) => task.push(live),
            None => {
                (bytes, rows) = (live.live_bytes(), live.file.rows);
                tasks.push(vec![live]);
            }
        }
    }
    tasks
}
