//! The example's downloads, from a hub on this machine.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Output;
use std::sync::Arc;
use std::{fs, thread};

use anyhow::Result;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::command::{assert_refused, command, losses, workspace};
use crate::common::assert_close;

/// Among a run's variables, this leaves out its export.
const NO_EXPORT: (&str, &str) = ("NO_EXPORT", "1");
const FIRST_COMMIT: &str = "c0ffee";

/// Serves the workspace's model as "a/open", as "a/gated" to the token "secret", as "a/flaky" with a fault in the first
/// requests for its weights, as "a/mirrored" with the revision only for HEAD, and as "a/silent" with weights that stop coming.
/// "a/moved" is gated too, and redirects its weights to `elsewhere` and its other files to "a/gated". The branch `main` of
/// "a/moving" moves after the first request, from the model to a commit whose files are broken; the tag `v1` stays.
struct Hub {
    folder: TempDir,
    endpoint: String,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start() -> Result<Self> {
        Self::redirecting_to("")
    }

    fn redirecting_to(elsewhere: &str) -> Result<Self> {
        let (folder, listener, requests) = (workspace("gpt2")?, TcpListener::bind("127.0.0.1:0")?, Arc::default());
        let hub = Self { endpoint: format!("http://{}", listener.local_addr()?), folder, requests };
        let (model, requests) = (hub.folder.path().join("model"), hub.requests.clone());
        let elsewhere = elsewhere.to_owned();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(serve(stream, &model, &elsewhere, &requests)));
        });
        Ok(hub)
    }

    fn run(&self, model: &str, variables: &[(&str, &str)]) -> Output {
        let export = if variables.contains(&NO_EXPORT) { "" } else { "--export tuned --overwrite" };
        let mut command = command(&self.folder, &format!("--json --plain --steps 1 --model a/{model} {export}"));
        let is_foreign =
            |name: &str| ["HF_", "HUGGING", "TRANSFORMERS", "PROXY"].iter().any(|it| name.to_uppercase().contains(it));
        std::env::vars().filter(|(name, _)| is_foreign(name)).for_each(|(name, _)| _ = command.env_remove(name));
        command
            .env("HF_HOME", "home")
            .env("HF_ENDPOINT", &self.endpoint)
            .envs(variables.iter().copied())
            .output()
            .unwrap()
    }

    #[track_caller]
    fn trains(&self, model: &str, variables: &[(&str, &str)]) {
        let output = self.run(model, variables);
        assert!(output.status.success(), "{output:?}");
        let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_close(&[line["loss"].as_f64().unwrap()], &losses(&self.folder, 0, "--plain --steps 1"));
    }

    #[track_caller]
    fn refuses(&self, model: &str, variables: &[(&str, &str)], parts: &[&str]) {
        let message = String::from_utf8(self.run(model, variables).stderr).unwrap();
        assert!(message.lines().count() == 1 && parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

fn serve(mut stream: TcpStream, model: &Path, elsewhere: &str, requests: &Mutex<Vec<String>>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = Vec::from_iter(lines).join("\n").to_lowercase();
    let (path, is_head) = (request.split(' ').nth(1).unwrap_or_default(), request.starts_with("head"));
    let earlier = requests.lock().iter().filter(|it| it.contains(path)).count();
    requests.lock().push(request.clone());
    let file = path.rsplit('/').next().unwrap_or_default();
    let fault = (path.contains("/flaky/") && file == "model.safetensors").then_some(earlier);
    let mut answer = |status: &str, length: usize, body: &[u8]| {
        write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n")?;
        stream.write_all(if is_head { &[] } else { body })
    };
    if (path.contains("/gated/") || path.contains("/moved/")) && !request.contains("authorization: bearer secret") {
        return answer("401 No\r\nx-error-code: GatedRepo", 0, &[]);
    }
    if path.contains("/moved/") {
        let (host, model) = if file == "model.safetensors" { (elsewhere, "open") } else { ("", "gated") };
        return answer(&format!("302 Found\r\nlocation: {host}/a/{model}/resolve/main/{file}"), 0, &[]);
    }
    let Ok(mut content) = fs::read(model.join(file)) else { return answer("404 No", 0, &[]) };
    let has_moved = path.contains("/moving/") && requests.lock().len() > 1;
    let commit = match path.rsplit('/').nth(1) {
        Some("main" | "bad") if has_moved => {
            content.reverse();
            "bad"
        }
        Some("main" | "v1" | FIRST_COMMIT) => FIRST_COMMIT,
        _ => return answer("404 No\r\nx-error-code: RevisionNotFound", 0, &[]),
    };
    let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let (first, last) = range.map_or((0, None), |(first, last)| (first.parse().unwrap(), last.parse().ok()));
    let (size, last) = (content.len(), last.unwrap_or(content.len() - 1));
    let commit = if is_head || !path.contains("/mirrored/") { &format!("\r\nx-repo-commit: {commit}") } else { "" };
    let status = format!("206 Part\r\netag: \"{file}\"\r\ncontent-range: bytes {first}-{last}/{size}{commit}");
    match (fault, &content[first..=last]) {
        (_, body) if path.contains("/silent/") && file == "model.safetensors" && body.len() > 1000 => {
            answer(&status, body.len(), &body[..1000])?;
            // Returns when the client hangs up.
            stream.read(&mut [0]).map(drop)
        }
        (Some(0), _) => answer("503 Busy", 0, &[]),
        (Some(2), body) => answer(&status, body.len(), &body[..1000]),
        (_, body) => answer(&status, body.len(), body),
    }
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn the_cache_is_where_the_variables_say_and_serves_offline() -> Result<()> {
    let hub = Hub::start()?;
    let [cache, offline] = [("HF_HUB_CACHE", "my cache"), ("HF_HUB_OFFLINE", "true")];
    hub.refuses("open", &[cache, offline], &["config.json", "my cache", "HF_HUB_OFFLINE"]);
    assert!(hub.requests.lock().is_empty());
    for model in ["open", "mirrored"] {
        hub.trains(model, &[cache, ("HF_HUB_OFFLINE", "0")]);
        assert!(hub.folder.path().join(format!("my cache/models--a--{model}/snapshots/c0ffee/config.json")).exists());
        hub.requests.lock().clear();
        hub.trains(model, &[cache, offline]);
        assert!(hub.requests.lock().is_empty() && !hub.folder.path().join("home").exists());
    }
    // The cache also knows which files the model lacks.
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    hub.trains("open", &[cache, ("HF_ENDPOINT", &closed)]);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_gated_model_needs_a_token_and_an_empty_one_is_none() -> Result<()> {
    let hub = Hub::start()?;
    hub.refuses("gated", &[("HF_TOKEN", "")], &["a/gated", "is gated", "HF_TOKEN"]);
    assert!(hub.requests.lock().iter().all(|request| !request.contains("authorization")));
    hub.trains("gated", &[("HF_TOKEN", "secret"), ("HF_HUB_CACHE", "first")]);
    fs::create_dir(hub.folder.path().join("home"))?;
    fs::write(hub.folder.path().join("home/token"), "secret\r\n")?;
    hub.trains("gated", &[("HF_TOKEN", ""), ("HF_HUB_CACHE", "second")]);
    Ok(())
}

#[test]
fn the_token_follows_no_redirect_to_another_server() -> Result<()> {
    let store = Hub::start()?;
    let hub = Hub::redirecting_to(&store.endpoint)?;
    hub.trains("moved", &[("HF_TOKEN", "secret")]);
    let requests = store.requests.lock();
    assert!(!requests.is_empty() && requests.iter().all(|request| !request.contains("secret")), "{requests:?}");
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn an_export_without_the_hub_has_all_of_the_models_files_or_is_refused() -> Result<()> {
    let (hub, offline) = (Hub::start()?, ("HF_HUB_OFFLINE", "1"));
    let [template, exported] = ["model", "tuned"].map(|name| hub.folder.path().join(name).join("chat_template.jinja"));
    fs::write(template, "{{ messages }}")?;
    hub.trains("open", &[NO_EXPORT]);
    hub.trains("open", &[NO_EXPORT, offline]);
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    for without in [offline, ("HF_ENDPOINT", &closed)] {
        hub.refuses("open", &[without], &["--export needs all of the model's files", "generation_config.json"]);
    }
    let wrong = Hub::start()?;
    fs::remove_dir_all(wrong.folder.path().join("model"))?;
    hub.refuses("open", &[("HF_ENDPOINT", &wrong.endpoint)], &["--export needs all of the model's files"]);
    hub.trains("open", &[]);
    fs::remove_file(&exported)?;
    hub.trains("open", &[offline]);
    assert_eq!(fs::read_to_string(exported)?, "{{ messages }}");
    Ok(())
}

#[test]
fn all_files_come_from_one_revision_which_can_be_pinned() -> Result<()> {
    let hub = Hub::start()?;
    hub.trains("moving", &[]);
    let elsewhere = [("HF_HUB_CACHE", "elsewhere")];
    hub.refuses("moving", &elsewhere, &["snapshots/bad/config.json"]);
    hub.trains("moving --revision v1", &elsewhere);
    hub.trains("moving --revision v1", &[elsewhere[0], ("HF_HUB_OFFLINE", "1")]);
    hub.refuses("moving --revision v2", &[], &["unknown model", "revision \"v2\""]);
    assert_refused(&hub.folder, "--revision v1", &["--revision", "is a folder"]);
    Ok(())
}

#[test]
fn a_download_outlasts_a_busy_server_and_goes_on_after_a_dropped_connection() -> Result<()> {
    let hub = Hub::start()?;
    hub.trains("flaky", &[]);
    assert!(hub.requests.lock().iter().any(|request| request.contains("range: bytes=999-")));
    Ok(())
}

#[test]
fn a_server_that_falls_silent_ends_the_run() -> Result<()> {
    let hub = Hub::start()?;
    hub.refuses("silent", &[("HF_HUB_DOWNLOAD_TIMEOUT", "6")], &["model.safetensors", "silent for 6 s"]);
    hub.refuses("open", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1m")], &["HF_HUB_DOWNLOAD_TIMEOUT must be"]);
    Ok(())
}
