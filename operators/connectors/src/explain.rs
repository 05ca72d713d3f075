//! Describes how jobs would run, and writes nothing.

use differential_deltalake_core::error::Result;

use crate::job::{Job, Observer, with_job_name};
use crate::prepare::{JobPlan, JobPreparation, Readiness};

/// Each job's table, with the plan of its query below.
pub fn explain(jobs: Vec<Job>, observer: &dyn Observer) -> Result<String> {
    #[cfg(feature = "postgres")]
    let jobs = {
        let mut staged = jobs;
        crate::postgres::inputs::stage(&mut staged).map(|_| staged)?
    };
    let jobs = &jobs[..];
    let (mut text, mut upcoming) = (String::new(), Vec::new());
    for (nth, job) in jobs.iter().enumerate() {
        let mut describe = || {
            let mut preparation = JobPreparation::new(job, false, None)?;
            preparation.is_explained = true;
            preparation.poll(job, observer)?;
            let table = preparation.settings.sink.location.to_string();
            let Readiness::Ready(setup) = preparation.readiness(jobs, nth, &upcoming, observer)? else {
                upcoming.push(None);
                return Ok(format!("{table}: an input has no columns yet\n"));
            };
            let JobPlan { query, sources, schema, .. } = setup.build(jobs, nth, false)?;
            upcoming.push(Some(schema));
            let is_append_only: Vec<_> =
                sources.iter().map(|source| source.is_none() && !setup.view.has_events).collect();
            let plan = query.map_or("  Copy the input\n".into(), |query| query.explain(&is_append_only));
            let filters =
                sources.iter().flatten().filter_map(|own| Some((&own.location, own.implied_filter.as_ref()?)));
            let filters = filters
                .map(|(input, filter)| format!("  Of {input}, only the files that may have {filter} are read\n"));
            Ok(format!("{table}:\n{plan}{}", filters.collect::<String>()))
        };
        text += &describe().map_err(|error| with_job_name(job, error))?;
    }
    Ok(text)
}
