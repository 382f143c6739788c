//! `numaserve pull`: fetches a model and its projector.

use numaserve_models::ModelSource;

use crate::error::Error;

pub fn pull(model: &str) -> Result<String, Error> {
    let source = model.parse::<ModelSource>()?;
    let path = source.resolve()?;
    source.projector()?;
    Ok(path.display().to_string())
}
