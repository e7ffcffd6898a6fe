//! How a pod manifest starts a program: its arguments, its environment and its view of the files.

use std::path::{Component, Path, PathBuf};

use serde_yaml::Value;

use super::config_file::{as_text, documents};
use super::{Launch, UNKNOWN, Variables, shell};

/// HandshakeLimiter the paths that a program sees into the host's.
#[derive(Debug, Default)]
pub(crate) struct Mounts {
    working_dir: PathBuf,
    /// A volume that is no `hostPath` has no place on the host.
    points: Vec<(PathBuf, Option<PathBuf>)>,
}

/// How the manifest starts `program`, or `None` if the YAML is no manifest.
pub(crate) fn launch(text: &str, program: &str) -> Result<Option<Launch>, String> {
    let documents = documents(text)?;
    let specs = documents.iter().flat_map(|it| [&it["spec"], &it["spec"]["template"]["spec"]]);
    let containers: Vec<(&Value, &Value)> =
        specs.flat_map(|spec| items(&spec["containers"]).map(move |it| (spec, it))).collect();
    if containers.is_empty() {
        return Ok(None);
    }
    let named = containers.iter().find(|(_, it)| it["name"] == program);
    let running = || containers.iter().find(|(_, it)| arguments(it, program).0.is_some());
    let by_image = || containers.iter().find(|(_, it)| image_name(it) == Some(program));
    let Some((spec, container)) = named.or_else(running).or_else(by_image) else {
        return Err(format!("no container of this pod runs {program}"));
    };
    let (arguments, environment) = arguments(container, program);
    let mut launch =
        Launch { environment, mounts: Mounts::of(spec, container), ..Launch::default() };
    match arguments {
        Some(arguments) => launch.add_arguments(&arguments),
        // The image's own entry point.
        None if items(&container["command"]).next().is_none() => {
            launch.add_arguments(&command_line(container, &launch.environment));
        }
        None => launch.opaque.push("command".to_owned()),
    }
    if items(&container["envFrom"]).next().is_some() {
        launch.opaque.push("envFrom".to_owned());
    }
    Ok(Some(launch))
}

/// The arguments that `program` gets, if the container is seen to run it, and its environment.
fn arguments(container: &Value, program: &str) -> (Option<Vec<String>>, Variables) {
    let mut environment = Variables::new();
    let mut budget = shell::MAX_EXPANDED;
    for variable in items(&container["env"]) {
        let name = as_text(&variable["name"]);
        let value = match variable["valueFrom"].is_null() {
            true => expand(&as_text(&variable["value"]), &environment, &mut budget),
            false => format!("{UNKNOWN}{name}"),
        };
        environment.insert(name, value);
    }
    let words = command_line(container, &environment);
    let arguments = match shell::script_of(&words) {
        // What kubelet leaves alone, such as `$(hostname)`, is the shell's.
        Some(script) => shell::run(&script.replace("\0(", "$("), program, &mut environment),
        None => shell::arguments_of(&words, program, &mut environment),
    };
    (arguments, environment)
}

fn command_line(container: &Value, environment: &Variables) -> Vec<String> {
    let mut budget = shell::MAX_EXPANDED;
    let words = items(&container["command"]).chain(items(&container["args"]));
    words.map(|word| expand(&as_text(word), environment, &mut budget)).collect()
}

/// kubelet's expansion: `$(NAME)`, with `$$` for a dollar sign.
fn expand(text: &str, environment: &Variables, budget: &mut usize) -> String {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        let reference = after.strip_prefix('(').and_then(|inner| {
            let end = inner.find([')', '$'])?;
            Some((environment.get(&inner[..end])?, inner[end..].strip_prefix(')')?))
        });
        rest = match reference.filter(|(value, _)| value.len() <= *budget) {
            Some((value, after)) => {
                *budget -= value.len();
                expanded.push_str(value);
                after
            }
            None => {
                expanded.push(if after.starts_with('(') { UNKNOWN } else { '$' });
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    expanded + rest
}

fn image_name(container: &Value) -> Option<&str> {
    container["image"].as_str()?.rsplit('/').next()?.split([':', '@']).next()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_sequence().into_iter().flatten()
}

impl Mounts {
    /// For a program on the host, whose relative paths are taken to start beside `file`.
    pub(super) fn beside(file: &Path) -> Self {
        Self { working_dir: file.parent().unwrap_or(file).to_owned(), points: Vec::new() }
    }

    fn of(spec: &Value, container: &Value) -> Self {
        let point = |mount: &Value| {
            let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]);
            let host = volume.and_then(|volume| volume["hostPath"]["path"].as_str());
            let host = host.filter(|_| mount["subPathExpr"].is_null());
            let below = Path::new(mount["subPath"].as_str().unwrap_or_default());
            let inside = clean(Path::new(mount["mountPath"].as_str()?));
            Some((inside, host.map(|host| Path::new(host).join(below))))
        };
        Self {
            working_dir: container["workingDir"].as_str().unwrap_or("/").into(),
            points: items(&container["volumeMounts"]).filter_map(point).collect(),
        }
    }

    /// A path that no volume covers is taken as it stands.
    pub(crate) fn on_host(&self, path: &str) -> Option<PathBuf> {
        let path = self.working_dir.join(Some(path).filter(|path| !path.contains(UNKNOWN))?);
        let inside = clean(&path);
        let covering = self.points.iter().filter(|(point, _)| inside.starts_with(point));
        match covering.max_by_key(|(point, _)| point.as_os_str().len()) {
            Some((point, host)) => {
                Some(clean(&host.as_ref()?.join(inside.strip_prefix(point).ok()?)))
            }
            None => Some(path),
        }
    }
}

/// Without `.`, `..` or a slash at the end.
fn clean(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut clean, part| {
        match part {
            Component::ParentDir => drop(clean.pop()),
            part => clean.push(part),
        }
        clean
    })
}
