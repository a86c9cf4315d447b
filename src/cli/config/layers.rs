//! Layered settings: flags override environment variables, which override the config file.
//!
//! A setting is declared once, as a flag. Its key in the file is the flag's name, and its
//! environment variable is that name in upper case. The flag's parser reads the value from any of
//! the three.

use std::any::TypeId;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::marker::PhantomData;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::file;
use crate::Secret;

const VARIABLE_PREFIX: &str = "TRIVIUM_";

/// The minimum similarity at which a known name is suggested for an unknown one.
const SIMILARITY_MIN: f64 = 0.8;

/// The command-line flags of the settings `T`, before the other layers are merged.
pub struct Layered<T> {
    flags: ArgMatches,
    settings: PhantomData<T>,
}

/// The values of one setting in one layer.
pub struct Entry<'a> {
    pub setting: &'a Arg,
    pub values: Vec<OsString>,
    /// The flag, variable or file location of the values, for error messages.
    pub source: String,
}

impl<T: Args> Layered<T> {
    /// Takes each setting from the highest layer that has it. Overridden values are validated too.
    pub fn resolve(&self, variables: &[(OsString, OsString)]) -> Result<T> {
        let command = build_command::<T>();
        let get_variable = |name: &str| {
            let found = variables.iter().find(|(other, value)| other == name && !value.is_empty());
            found.map(|(_, value)| value)
        };
        let path = self.flags.get_one::<PathBuf>("config").cloned();
        let mut entries = match path.or_else(|| get_variable("TRIVIUM_CONFIG").map(PathBuf::from)) {
            Some(path) => file::read_entries(&path, &command)?,
            None => Vec::new(),
        };
        for setting in command.get_arguments() {
            let source = get_variable_name(setting);
            if let Some(value) = get_variable(&source) {
                entries.push(Entry { setting, values: split_list(setting, value), source });
            }
            let id = setting.get_id().as_str();
            if self.flags.value_source(id) == Some(ValueSource::CommandLine) {
                let values = self.flags.get_raw(id).into_iter().flatten().map(Into::into).collect();
                entries.push(Entry {
                    setting,
                    values,
                    source: format!("--{}", get_flag_name(setting)),
                });
            }
        }
        entries.iter().try_for_each(Entry::validate)?;
        let effective_entries = command.get_arguments().filter_map(|setting| {
            entries.iter().rfind(|entry| entry.setting.get_id() == setting.get_id())
        });
        let flags = effective_entries
            .flat_map(|entry| entry.values.iter().map(|value| entry.to_flag(value)));
        Ok(T::from_arg_matches(&command.clone().try_get_matches_from(flags)?)?)
    }

    /// Returns a warning for each `TRIVIUM_` environment variable that is not a setting. Other
    /// programs set such variables too, so it is not an error.
    pub fn find_unknown_variables(&self, variables: &[(OsString, OsString)]) -> Vec<String> {
        let mut known = Vec::from_iter(build_command::<T>().get_arguments().map(get_variable_name));
        known.push("TRIVIUM_CONFIG".into());
        let describe = |(name, value): &(OsString, OsString)| {
            let name = name.to_string_lossy().into_owned();
            let rest =
                name.strip_prefix(VARIABLE_PREFIX).filter(|rest| !rest.starts_with("CTL_"))?;
            (!known.contains(&name) && !is_from_kubernetes(&name, value)).then(|| {
                let hint = suggest_name(&known, |other| {
                    compute_similarity(rest, &other[VARIABLE_PREFIX.len()..])
                });
                format!("{name} is not a setting, and is ignored{hint}")
            })
        };
        variables.iter().filter_map(describe).collect()
    }
}

impl Entry<'_> {
    fn to_flag(&self, value: &OsStr) -> OsString {
        OsString::from_iter([format!("--{}=", get_flag_name(self.setting)).as_ref(), value])
    }

    fn validate(&self) -> Result<()> {
        let argument = Arg::new("value").long("value");
        let argument = argument.value_parser(self.setting.get_value_parser().clone());
        let mut parser = Command::new("serve").no_binary_name(true).arg(argument);
        for value in &self.values {
            let flag = OsString::from_iter(["--value=".as_ref(), &**value]);
            let Err(error) = parser.try_get_matches_from_mut([flag]) else { continue };
            let choices = error.get(ContextKind::ValidValue).map(ToString::to_string);
            match (error.source(), choices.filter(|choices| !choices.is_empty())) {
                _ if has_type::<Secret>(self.setting) => bail!("{} is not valid", self.source),
                (Some(cause), _) => bail!("{} cannot be {value:?}: {cause}", self.source),
                (_, Some(choices)) => bail!("{} cannot be {value:?}: try {choices}", self.source),
                _ => bail!("{} cannot be {value:?}", self.source),
            }
        }
        Ok(())
    }
}

/// The flag without its dashes, which is also the key in the file.
pub fn get_flag_name(setting: &Arg) -> &str {
    setting.get_long().expect("every setting is a long flag")
}

pub fn has_type<V: 'static>(setting: &Arg) -> bool {
    setting.get_value_parser().type_id() == TypeId::of::<V>()
}

pub fn is_list(setting: &Arg) -> bool {
    matches!(setting.get_action(), ArgAction::Append)
}

/// Returns an error suffix that suggests the most similar of `names`, or an empty string if none is
/// similar enough.
pub fn suggest_name(names: &[String], score: impl Fn(&str) -> f64) -> String {
    let best = names.iter().map(|name| (score(name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    let best = best.filter(|&(score, _)| score >= SIMILARITY_MIN);
    best.map(|(_, name)| format!("; did you mean {name}?")).unwrap_or_default()
}

pub fn compute_similarity(a: &str, b: &str) -> f64 {
    strsim::jaro_winkler(&a.to_lowercase(), &b.to_lowercase())
}

fn get_variable_name(setting: &Arg) -> String {
    format!("{VARIABLE_PREFIX}{}", get_flag_name(setting).to_uppercase().replace('-', "_"))
}

/// Splits an environment variable's `value` at commas, if `setting` is a list.
fn split_list(setting: &Arg, value: &OsStr) -> Vec<OsString> {
    match value.to_str().filter(|_| is_list(setting)) {
        Some(list) => {
            list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
        }
        None => vec![value.into()],
    }
}

/// For a service named `trivium`, Kubernetes sets many such environment variables in every pod.
fn is_from_kubernetes(name: &str, value: &OsStr) -> bool {
    name.contains("_SERVICE_")
        || name.contains("_PORT_")
        || (name.ends_with("_PORT") && value.to_string_lossy().contains("://"))
}

fn build_command<T: Args>() -> Command {
    with_settings::<T>(Command::new("serve").no_binary_name(true))
}

/// Adds the flags of `T`. A switch also accepts `=false`, so that a higher layer can override a
/// lower one.
fn with_settings<T: Args>(command: Command) -> Command {
    T::augment_args(command).args_override_self(true).mut_args(|arg| match arg.get_action() {
        ArgAction::SetTrue => {
            let arg = arg.action(ArgAction::Set).num_args(0..=1).require_equals(true);
            let arg = arg.value_parser(value_parser!(bool)).value_name("BOOL");
            arg.default_value("false").default_missing_value("true")
        }
        _ => arg,
    })
}

impl<T: Args> Args for Layered<T> {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config").long("config").value_name("FILE");
        let config = config.value_parser(value_parser!(PathBuf)).help("A TOML file of settings");
        with_settings::<T>(command.arg(config)).after_help(
            "Each flag is also an environment variable and a key in the config file: \
                 --data-dir is TRIVIUM_DATA_DIR and data-dir.\nA flag overrides a variable, and a \
                 variable overrides the file.",
        )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T> FromArgMatches for Layered<T> {
    fn from_arg_matches(flags: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { flags: flags.clone(), settings: PhantomData })
    }

    fn update_from_arg_matches(&mut self, flags: &ArgMatches) -> Result<(), clap::Error> {
        self.flags = flags.clone();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Args, Debug)]
    struct Example {
        #[arg(long)]
        password: Option<Secret>,
        #[arg(long)]
        switch: bool,
        #[arg(long)]
        name: Vec<String>,
    }

    fn resolve_example(file: &str, variables: &[(&str, &str)], flags: &[&str]) -> Result<Example> {
        let config = tempfile::NamedTempFile::new()?;
        std::fs::write(&config, file)?;
        let path = [("TRIVIUM_CONFIG", config.path().to_str().unwrap())];
        let variables =
            variables.iter().chain(&path).map(|&(name, value)| (name.into(), value.into()));
        let command = Layered::<Example>::augment_args(Command::new("test").no_binary_name(true));
        Layered::from_arg_matches(&command.get_matches_from(flags))?
            .resolve(&Vec::from_iter(variables))
    }

    #[test]
    fn higher_layer_replaces_list_and_resets_switch() {
        let file = "switch = true\nname = ['a', 'b']";
        let variables = [("TRIVIUM_SWITCH", "false"), ("TRIVIUM_NAME", "c, d")];
        let settings = |file, variables, flags| {
            let Example { switch, name, .. } = resolve_example(file, variables, flags).unwrap();
            (switch, name.join(" "))
        };
        assert_eq!(settings("", &[], &[]), (false, "".into()));
        assert_eq!(settings(file, &[("TRIVIUM_NAME", "")], &[]), (true, "a b".into()));
        assert_eq!(settings(file, &variables, &[]), (false, "c d".into()));
        assert_eq!(settings(file, &variables, &["--switch", "--name=e,f"]), (true, "e,f".into()));
    }

    #[test]
    fn secret_is_redacted_in_debug_output_and_errors() {
        let settings = resolve_example("password = '-8675309'", &[], &[]).unwrap();
        assert!(!format!("{settings:?}").contains("8675309"));
        assert_eq!(settings.password.unwrap().reveal(), "-8675309");
        for value in ["8675309", "x8675309", "'8675309", "['8675309']", "\"8675309\\q\""] {
            let error = resolve_example(&format!("\npassword = {value}"), &[], &[]).unwrap_err();
            let error = format!("{error:#}");
            assert!(error.contains(":2: ") && !error.contains("8675309"), "{error}");
        }
    }
}
