//! Files of the Hugging Face hub, through its cache and with the variables of huggingface_hub.
//!
//! The requests are made here because the hf-hub crate sends the token along to the host that a file is redirected to.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Error::{Status, Transport};
use ureq::{Agent, Response};

/// The seconds before each new try of a download that has broken off.
const PAUSES: [u64; 5] = [1, 2, 4, 8, 8];
/// The seconds for which a server may be silent, unless a variable says otherwise.
const SILENCE: u64 = 60;
const MOST_REDIRECTS: usize = 10;
/// The length of a commit's full hash.
const COMMIT_DIGITS: usize = 40;

/// One commit of a repository. All files come from it, so a branch that moves between two downloads mixes nothing.
pub struct Snapshot {
    name: String,
    pub commit: String,
    /// A file that the repository is sure to have.
    config: &'static str,
    cache: Cache,
}

impl Snapshot {
    /// `None` if the hub has no such repository with a `config` at this branch, tag or commit. A branch or a tag that the
    /// cache knows stays at the commit in the cache.
    pub fn open(name: &str, revision: &str, config: &'static str) -> Result<Option<Self>> {
        if !name.splitn(2, '/').chain(revision.split('/')).all(is_word) {
            return Ok(None);
        }
        let cache = Cache(cache_folder()?.join(format!("models--{}", name.replace('/', "--"))));
        let commit = if revision.len() == COMMIT_DIGITS && is_commit(revision) {
            revision.to_lowercase()
        } else if let Some(commit) = cache.commit(revision) {
            commit
        } else {
            let hub = Hub::new(&cache)?;
            let Some(commit) = hub.retry(|| hub.commit(&hub.url(name, revision, config)))? else { return Ok(None) };
            cache.keep_commit(revision, commit)?
        };
        Ok(Some(Self { name: name.into(), commit, config, cache }))
    }

    /// A file from the cache, or else from the hub. `None` if the commit has no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { name, commit, config, cache } = self;
        if let Some(known) = cache.find(commit, file) {
            return Ok(known);
        }
        let hub = Hub::new(cache)?;
        let path = hub.retry(|| hub.download(self, file))?;
        // A proxy or a wrong endpoint answers 404 too. Only a server that has the commit can say that it lacks a file.
        if path.is_none() && file != *config {
            let found = hub.retry(|| hub.commit(&hub.url(name, commit, config)))?;
            ensure!(
                found.is_some(),
                "the server lacks the commit {commit}; check HF_ENDPOINT, or give another --revision"
            );
            // A cache that cannot be written only costs the request again.
            let _ =
                cache.folder(Path::new(".no_exist").join(commit)).and_then(|folder| fs::write(folder.join(file), ""));
        }
        Ok(path)
    }
}

fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// A model's folder in the cache, laid out as huggingface_hub does.
struct Cache(PathBuf);

impl Cache {
    fn commit(&self, revision: &str) -> Option<String> {
        let stored = fs::read_to_string(self.0.join("refs").join(revision)).ok()?;
        is_commit(stored.trim()).then(|| stored.trim().into())
    }

    /// Notes a revision's commit, and returns it. If another rank has just noted one, that one counts.
    fn keep_commit(&self, revision: &str, commit: String) -> io::Result<String> {
        let lock = File::create(self.folder(".locks")?.join("refs"))?;
        lock.lock()?;
        if let Some(earlier) = self.commit(revision) {
            return Ok(earlier);
        }
        let path = Path::new("refs").join(revision);
        self.folder(path.with_file_name(""))?;
        fs::write(self.0.join(path), &commit)?;
        Ok(commit)
    }

    /// `Some(None)` if the commit is known to lack the file.
    fn find(&self, commit: &str, file: &str) -> Option<Option<PathBuf>> {
        let [present, absent] = ["snapshots", ".no_exist"].map(|kind| self.0.join(kind).join(commit).join(file));
        if present.exists() { Some(Some(present)) } else { absent.exists().then_some(None) }
    }

    /// Makes a subfolder.
    fn folder(&self, name: impl AsRef<Path>) -> io::Result<PathBuf> {
        let folder = self.0.join(name);
        fs::create_dir_all(&folder).map(|()| folder)
    }
}

struct Hub {
    agent: Agent,
    endpoint: String,
    silence: u64,
}

impl Hub {
    /// Connects for something that the `cache` lacks.
    fn new(cache: &Cache) -> Result<Self> {
        let offline = variable(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).unwrap_or_default().to_uppercase();
        if ["1", "ON", "YES", "TRUE"].contains(&offline.as_str()) {
            bail!("it is not in {}, and HF_HUB_OFFLINE forbids a download", cache.0.display());
        }
        let silence = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).map_or(Ok(SILENCE), |seconds| seconds.parse());
        let silence = silence.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?.max(1);
        let limit = Duration::from_secs(silence);
        let agent = ureq::builder().try_proxy_from_env(true).redirects(0).timeout_read(limit).build();
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        Ok(Self { agent, endpoint: endpoint.trim_end_matches('/').into(), silence })
    }

    fn url(&self, name: &str, revision: &str, file: &str) -> String {
        format!("{}/{name}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"))
    }

    /// Repeats a request while its failure may pass. `None` if the hub lacks what it asks for.
    fn retry<T>(&self, request: impl Fn() -> Result<T>) -> Result<Option<T>> {
        let mut failures = 0;
        loop {
            match request() {
                Ok(answer) => return Ok(Some(answer)),
                Err(error) if is_absence(&error) => return Ok(None),
                Err(error) if failures < PAUSES.len() && may_pass(&error, failures > 0) => {
                    thread::sleep(Duration::from_secs(PAUSES[failures]));
                    failures += 1;
                }
                Err(error) => return Err(self.explain(error)),
            }
        }
    }

    /// The commit that the file's URL resolves to. Mirrors name it only in the answer to a HEAD request.
    fn commit(&self, url: &str) -> Result<String> {
        let answers = self.follow("HEAD", url, 0)?;
        let commit = answers.iter().find_map(|answer| answer.header("x-repo-commit"));
        let commit = commit.filter(|commit| is_commit(commit));
        Ok(commit.context("the server is not the hub: it names no commit; check HF_ENDPOINT and any proxy")?.into())
    }

    /// One try, which carries on where the last has broken off.
    fn download(&self, Snapshot { name, commit, cache, .. }: &Snapshot, file: &str) -> Result<PathBuf> {
        let url = self.url(name, commit, file);
        let served = self.commit(&url)?;
        ensure!(
            served == *commit,
            "the server has the file of the commit {served}, not of {commit}; give that to --revision"
        );
        let path = cache.folder(Path::new("snapshots").join(commit))?.join(file);
        // Under torchrun the other ranks want the file too, and wait here.
        let lock = File::create(cache.folder(".locks")?.join(file))?;
        lock.lock()?;
        if !path.exists() {
            let partial = cache.folder("blobs")?.join(format!("{commit}-{file}.incomplete"));
            self.complete(&url, file, &mut File::options().append(true).create(true).open(&partial)?)?;
            fs::rename(partial, &path)?;
        }
        Ok(path)
    }

    /// Appends what a partial download lacks.
    fn complete(&self, url: &str, name: &str, partial: &mut File) -> Result<()> {
        // Asking from the end of a complete file would be an error, so the last byte comes again.
        let mut start = partial.seek(io::SeekFrom::End(0))?.saturating_sub(1);
        let answer = self.follow("GET", url, start)?.pop().context("the server gave no answer")?;
        if answer.status() != 206 {
            start = 0;
        }
        partial.set_len(start)?;
        let rest = answer.header("content-length").and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}")?;
        let bar = ProgressBar::new(start + rest).with_style(style).with_position(start).with_message(name.to_owned());
        io::copy(&mut bar.wrap_read(answer.into_reader()), partial)?;
        Ok(partial.sync_all()?)
    }

    /// The answers to a request and its redirects. The token goes only to the scheme, host and port of the endpoint.
    fn follow(&self, method: &str, url: &str, start: u64) -> Result<Vec<Response>> {
        let mut url = self.agent.get(url).request_url()?.as_url().clone();
        let (own_origin, mut answers) = (url.origin(), Vec::new());
        while answers.len() <= MOST_REDIRECTS {
            let mut request = self.agent.request_url(method, &url).set("Accept-Encoding", "identity");
            if start > 0 {
                request = request.set("Range", &format!("bytes={start}-"));
            }
            if let Some(token) = token().filter(|_| url.origin() == own_origin) {
                request = request.set("Authorization", &format!("Bearer {token}"));
            }
            let answer = request.call()?;
            if answer.status() < 300 {
                answers.push(answer);
                return Ok(answers);
            }
            url = url.join(answer.header("location").context("the server redirects to nowhere")?)?;
            // The store that holds large files may refuse a HEAD, and the hub's answer already names the commit.
            let is_enough = method == "HEAD" && answer.has("x-repo-commit");
            answers.push(answer);
            if is_enough {
                return Ok(answers);
            }
        }
        bail!("the server redirects more than {MOST_REDIRECTS} times")
    }

    fn explain(&self, error: Error) -> Error {
        if is_silence(&error) {
            let remedy = "run the command again, or raise HF_HUB_DOWNLOAD_TIMEOUT";
            return anyhow!("the server has been silent for {} s; {remedy}", self.silence);
        }
        match error.downcast_ref() {
            Some(Status(401 | 403 | 404, answer)) => anyhow!("{}", refusal(answer)),
            Some(Transport(_)) => anyhow!("{error}; HF_HUB_OFFLINE=1 runs with the files in the cache"),
            _ => error,
        }
    }
}

/// A 404 for the whole model may only mean that the token cannot read it.
fn is_absence(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(Status(404, answer)) if answer.header("x-error-code") != Some("RepoNotFound"))
}

fn is_silence(error: &Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|it| it.kind() == ErrorKind::TimedOut)
}

fn refusal(answer: &Response) -> String {
    let cause = match answer.header("x-error-code") {
        Some("GatedRepo") => "the model is gated; accept its terms on its page, and",
        _ => "unknown model, or one that is private or gated; check its name, or",
    };
    format!("{cause} set HF_TOKEN to a token that may read it")
}

/// Whether a connection broke or the server is busy. One that was never reached is not tried again, since that would only delay
/// the message.
fn may_pass(error: &Error, was_reached: bool) -> bool {
    use ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
    match (error.downcast_ref(), error.downcast_ref::<io::Error>()) {
        _ if is_silence(error) => false,
        (Some(Status(status, _)), _) => matches!(status, 408 | 429 | 500..),
        (Some(Transport(transport)), _) => was_reached || transport.kind() == ureq::ErrorKind::Io,
        (None, Some(error)) => matches!(error.kind(), ConnectionAborted | ConnectionReset | UnexpectedEof),
        (None, None) => false,
    }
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

fn cache_folder() -> Result<PathBuf> {
    let folder = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(hf_home()?.join("hub")));
    folder.context("there is no home folder for the cache; set HF_HOME")
}

/// The token in the environment, or else the one that `hf auth login` saved.
fn token() -> Option<String> {
    variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
        let path = path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(hf_home()?.join("token")))?;
        Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    })
}
