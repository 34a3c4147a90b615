//! Files of the Hugging Face hub, through its cache and with the variables of huggingface_hub.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Error::{Status, Transport};

/// The seconds before each new try of a download that has broken off.
const PAUSES: [u64; 5] = [1, 2, 4, 8, 8];

/// The seconds for which a server may be silent, unless a variable says otherwise, and the fewest that it can say. A try that
/// waits for another process's download is silent for five.
const SILENCE: u64 = 60;
const SHORTEST_SILENCE: u64 = 6;

/// A file from the cache, or else from the hub. `None` if the hub has no such model or file.
pub fn fetch(model: &str, file: &str) -> Result<Option<PathBuf>> {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !model.splitn(2, '/').all(is_word) {
        return Ok(None);
    }
    let cache = cache()?;
    if let Some(path) = cache.model(model.into()).get(file) {
        return Ok(Some(path));
    }
    // As in transformers, a file that not every model has counts as absent if it is out of reach.
    let is_needed = matches!(file, "config.json" | "tokenizer.json") || file.ends_with(".safetensors");
    let offline = variable(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).unwrap_or_default().to_uppercase();
    if ["1", "ON", "YES", "TRUE"].contains(&offline.as_str()) {
        ensure!(!is_needed, "it is not in {}, and HF_HUB_OFFLINE forbids a download", cache.path().display());
        return Ok(None);
    }
    let (mut failures, mut waits) = (0, 0);
    let error = loop {
        match download_unless_silent(&cache, model, file)? {
            Ok(path) => return Ok(Some(path)),
            // Under torchrun another rank may be downloading the file; each try waits five seconds for it.
            Err(ApiError::LockAcquisition(_)) if waits < 720 => waits += 1,
            Err(ApiError::LockAcquisition(_)) => bail!("another process has kept it locked in the cache for an hour"),
            Err(error) if failures < PAUSES.len() && may_pass(&error, failures > 0) => {
                thread::sleep(Duration::from_secs(PAUSES[failures]));
                failures += 1;
            }
            Err(error) => break error,
        }
    };
    match &error {
        ApiError::RequestError(error) => match &**error {
            Status(401 | 403, answer) if is_needed => bail!("{}", refusal(answer)),
            Status(401 | 403 | 404, _) => Ok(None),
            Transport(_) if !is_needed => {
                eprintln!("warning: going on without {file}, which {model} may have: {error}");
                Ok(None)
            }
            Transport(_) => bail!("{error}; HF_HUB_OFFLINE=1 runs with the files in the cache"),
            Status(..) => bail!("{error}"),
        },
        ApiError::MissingHeader(_) => bail!("the server is not the hub: {error}; check HF_ENDPOINT and any proxy"),
        _ => bail!("{error}"),
    }
}

fn refusal(answer: &ureq::Response) -> String {
    let cause = match answer.header("x-error-code") {
        Some("GatedRepo") => "the model is gated; accept its terms on its page, and",
        _ => "unknown model, or one that is private or gated; check its name, or",
    };
    format!("{cause} set HF_TOKEN to a token that may read it")
}

/// Whether a connection broke or the server is busy. One that was never reached is not tried again, since that would only delay
/// the message.
fn may_pass(error: &ApiError, was_reached: bool) -> bool {
    use ErrorKind::{ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    match error {
        ApiError::IoError(error) => {
            matches!(error.kind(), ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof)
        }
        ApiError::RequestError(error) => match &**error {
            Status(status, _) => matches!(status, 408 | 429 | 500..),
            Transport(transport) => was_reached || transport.kind() == ureq::ErrorKind::Io,
        },
        _ => false,
    }
}

/// hf-hub sets no time limit, so the try has a thread of its own. A silent one keeps the file locked, and so ends the run.
fn download_unless_silent(cache: &Cache, model: &str, file: &str) -> Result<Result<PathBuf, ApiError>> {
    let limit = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).map_or(Ok(SILENCE), |seconds| seconds.parse());
    let limit = limit.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?.max(SHORTEST_SILENCE);
    let (bar, (reply, outcome)) = (ProgressBar::new(0), mpsc::channel());
    let (cache, model, file, its_bar) = (cache.clone(), model.to_owned(), file.to_owned(), bar.clone());
    thread::spawn(move || reply.send(download(&cache, &model, &file, its_bar)).is_ok());
    let (mut received, mut silent_for) = (0, 0);
    while silent_for < limit {
        match outcome.recv_timeout(Duration::from_secs(1)) {
            Err(RecvTimeoutError::Timeout) if bar.position() == received => silent_for += 1,
            Err(RecvTimeoutError::Timeout) => (received, silent_for) = (bar.position(), 0),
            outcome => return outcome.context("the download has panicked"),
        }
    }
    bail!("the server has been silent for {limit} s; run the command again, or raise HF_HUB_DOWNLOAD_TIMEOUT")
}

/// One try, which carries on where the last has broken off.
fn download(cache: &Cache, model: &str, file: &str, bar: ProgressBar) -> Result<PathBuf, ApiError> {
    // Another process may have fetched it since the last try.
    if let Some(path) = cache.model(model.into()).get(file) {
        return Ok(path);
    }
    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    let hub = ApiBuilder::from_cache(cache.clone()).with_endpoint(endpoint.trim_end_matches('/').into());
    let repository = hub.with_token(token()).build()?.model(model.into());
    match repository.download_with_progress(file, bar.clone()) {
        Err(ApiError::MissingHeader(_)) => from_mirror(cache, &repository.url(file), model, file, bar),
        result => result,
    }
}

/// hf-hub looks for a file's revision in the answer to a ranged GET. Mirrors that were made for the Python client
/// give it only for HEAD. A download from them starts over with each try.
fn from_mirror(cache: &Cache, url: &str, model: &str, file: &str, bar: ProgressBar) -> Result<PathBuf, ApiError> {
    let agent = ureq::builder().try_proxy_from_env(true).build();
    let call = |method| {
        let authorize = |request: ureq::Request, token| request.set("Authorization", &format!("Bearer {token}"));
        token().into_iter().fold(agent.request(method, url), authorize).call().map_err(Box::new)
    };
    let head = call("HEAD")?;
    let commit = head.header("x-repo-commit").filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
    let commit = commit.ok_or(ApiError::MissingHeader("x-repo-commit"))?;
    let repository = Repo::model(model.into());
    let folder = cache.path().join(repository.folder_name()).join("snapshots").join(commit);
    fs::create_dir_all(&folder)?;

    bar.set_length(head.header("content-length").and_then(|bytes| bytes.parse().ok()).unwrap_or(0));
    bar.set_style(ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}").expect("it is valid"));
    let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
    io::copy(&mut bar.with_message(file.to_owned()).wrap_read(call("GET")?.into_reader()), &mut draft)?;
    draft.persist(folder.join(file)).map_err(io::Error::from)?;
    cache.repo(repository).create_ref(commit)?;
    Ok(folder.join(file))
}

/// The first of these variables that is set and not blank.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| Some(env::var(name).ok()?.trim().to_owned())).find(|value| !value.is_empty())
}

/// As `variable`, with `~` for the user's home.
fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).or(Some(path))
}

fn hf_home() -> Option<PathBuf> {
    let caches = || path_variable(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

fn cache() -> Result<Cache> {
    let folder = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(hf_home()?.join("hub")));
    folder.map(Cache::new).context("there is no home folder for the cache; set HF_HOME")
}

/// The token in the environment, or else the one that `hf auth login` saved.
fn token() -> Option<String> {
    variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
        let path = path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(hf_home()?.join("token")))?;
        Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    })
}
