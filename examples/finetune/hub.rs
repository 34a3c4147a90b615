//! Files of the Hugging Face hub, through its cache.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Error::Status;

/// `None` if the hub shows us no such model or file.
pub fn fetch(model: &str, file: &str) -> Result<Option<PathBuf>> {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !model.splitn(2, '/').all(is_word) {
        return Ok(None);
    }
    let token = env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
    let hub = ApiBuilder::from_env().with_progress(io::stderr().is_terminal()).with_token(token.clone()).build()?;
    let repository = hub.model(model.into());
    // Under torchrun another rank may be downloading the file; each try waits five seconds for it.
    let mut tries = (0..720).map(|_| repository.get(file));
    match tries.find(|tried| !matches!(tried, Err(ApiError::LockAcquisition(_)))) {
        Some(Ok(path)) => Ok(Some(path)),
        Some(Err(ApiError::RequestError(error))) if matches!(*error, Status(401 | 403 | 404, _)) => Ok(None),
        Some(Err(ApiError::MissingHeader(_))) => from_mirror(&repository.url(file), token, model, file).map(Some),
        Some(Err(error)) => bail!("{error}"),
        None => bail!("another process has kept it locked in the cache for an hour"),
    }
}

/// hf-hub looks for a file's revision in the answer to a ranged GET. Mirrors that were made for the Python client
/// give it only for HEAD.
fn from_mirror(url: &str, token: Option<String>, model: &str, file: &str) -> Result<PathBuf> {
    let agent = ureq::builder().try_proxy_from_env(true).build();
    let call = |method| {
        let request = agent.request(method, url);
        let request =
            token.iter().fold(request, |request, token| request.set("Authorization", &format!("Bearer {token}")));
        request.call().map_err(|error| anyhow::anyhow!("{error}"))
    };
    let head = call("HEAD")?;
    let commit = head.header("x-repo-commit").filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
    let commit = commit.context("the server names no revision")?;
    let (cache, repository) = (Cache::from_env(), Repo::model(model.into()));
    let folder = cache.path().join(repository.folder_name()).join("snapshots").join(commit);
    fs::create_dir_all(&folder)?;

    let bar = ProgressBar::new(head.header("content-length").and_then(|bytes| bytes.parse().ok()).unwrap_or(0));
    let bar = bar.with_style(ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}")?);
    let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
    io::copy(&mut bar.with_message(file.to_owned()).wrap_read(call("GET")?.into_reader()), &mut draft)?;
    draft.persist(folder.join(file))?;
    cache.repo(repository).create_ref(commit)?;
    Ok(folder.join(file))
}
