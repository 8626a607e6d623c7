//! `weft run`: starts a command with what libfabric, Open MPI and MPICH need to use Weft.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use clap::Args;
use clap::builder::PossibleValuesParser;
use weft::Provider;
use weft_fabric::settings::{Alias, Misnamed, Settings};

use crate::api::weft_names;
use crate::{Result, provider_files};

/// Each is set unless the user has set it. Open MPI ranks these above its files of parameters.
const DEFAULTS: [(&str, &str); 7] = [
    ("FI_PROVIDER", "weft"),
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    // One-sided calls go through the ofi btl, which Debian turns off and UCX would outrank.
    ("OMPI_MCA_btl", "^openib,uct"),
    ("OMPI_MCA_osc", "^ucx"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    // Otherwise the ranks of one host bypass libfabric.
    ("MPIR_CVAR_NOLOCAL", "1"),
];

const OPEN_MPI_PROVIDERS: &str = "OMPI_MCA_mtl_ofi_provider_include";

/// What Open MPI passes on to other hosts.
const OPEN_MPI_4_LIST: &str = "OMPI_MCA_mca_base_env_list";
/// The one that can be combined with `-x`.
const OPEN_MPI_4_X_LIST: &str = "OMPI_MCA_mca_base_env_list_internal";
const OPEN_MPI_5_PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";

/// The options of `weft run`.
#[derive(Args)]
pub struct Options {
    /// The provider to use [default: FI_PROVIDER, or else weft]
    #[arg(short, long, value_name = "NAME", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(weft_names()))]
    provider: Option<String>,
    /// Take the place of this provider of libfabric's, for a program that accepts no other name
    #[arg(long = "as", value_name = "NAME", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(Alias::ALL.map(Alias::name)))]
    alias: Option<String>,
    /// Have each process say that it uses Weft, and print its counters, as FI_WEFT_STATS=1 does
    #[arg(long)]
    stats: bool,
    /// Print the command and its variables, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// The program and its arguments, such as: mpirun -n 4 ./app
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

type Variables = BTreeMap<String, OsString>;

/// Replaces this process by the command, so that signals and the exit status are its own.
pub fn run(options: &Options) -> Result<ExitCode> {
    let (mut variables, unset) = check_settings()?;
    let provider = options.provider.as_ref().map(|name| name.to_lowercase());
    variables.extend(provider.map(|name| ("FI_PROVIDER".into(), name.into())));
    variables.extend(options.stats.then(|| ("FI_WEFT_STATS".into(), "1".into())));
    for (name, value) in DEFAULTS.into_iter().filter(|(name, _)| given(name).is_none()) {
        variables.entry(name.into()).or_insert(value.into());
    }
    variables.insert("FI_PROVIDER_PATH".into(), provider_path()?);
    let alias = options.alias.as_ref().map(|name| name.to_lowercase());
    if let Some(alias) = alias.or_else(|| Some(Alias::from_env()?.name().into())) {
        answer_as(&alias, &mut variables)?;
    } else if let Some(names) = given("FI_PROVIDER").filter(|_| options.provider.is_none())
        && !names.to_string_lossy().to_lowercase().trim_start_matches('^').contains("weft")
    {
        eprintln!("weft: FI_PROVIDER is {names:?}, so Weft may go unused; unset it, or pass -p");
    }

    let mut words = options.command.clone();
    pass_to_other_hosts(&mut variables, &unset, &mut words);

    if options.dry_run {
        let assignments = variables.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
        println!("{}", assignments.chain(words.iter().map(quoted)).collect::<Vec<_>>().join(" "));
        return Ok(ExitCode::SUCCESS);
    }
    let mut command = Command::new(&words[0]);
    for name in unset {
        command.env_remove(name);
    }
    let error = command.args(&words[1..]).envs(variables).exec();
    eprintln!("weft: cannot run {}: {error}", words[0].display());
    // The statuses that a shell gives.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

/// Says here, once, what every rank would say about the settings. Returns the variables to set and
/// those to unset, so that the job gets each name in upper case.
fn check_settings() -> Result<(Variables, Vec<String>)> {
    let settings = Settings::from_env()?;
    if let Some(wanted) = &settings.iface
        && let Err(error) = weft_prov_util::interface::local_ip(Some(wanted), |_| true)
    {
        // A login node need not have the interfaces of the hosts that the ranks run on.
        eprintln!("weft: {error}; only ranks on other hosts can use it");
    }
    let (mut set, mut unset) = (Variables::new(), Vec::new());
    for misnamed in Settings::misnamed_variables() {
        eprintln!("weft: {misnamed}");
        match misnamed {
            Misnamed::WrongCase(name) => {
                set.extend(given(&name).map(|value| (name.to_ascii_uppercase(), value)));
                unset.push(name);
            }
            Misnamed::Overridden(name) => unset.push(name),
            // The job may load a newer Weft, which knows it.
            Misnamed::Unknown(_) => {}
        }
    }
    Ok((set, unset))
}

/// Has Weft answer as `alias`. Its own name in `FI_PROVIDER` says which provider does so.
fn answer_as(alias: &str, variables: &mut Variables) -> Result<()> {
    let names = variables.get("FI_PROVIDER").cloned().or_else(|| given("FI_PROVIDER"));
    let names = names.unwrap_or_default().to_string_lossy().into_owned();
    let own = names.split(',').find_map(Provider::named).filter(|_| !names.starts_with('^'));
    let names = format!("{alias},{}", own.unwrap_or_default().name());
    // Open MPI passes over `tcp` unless it is told otherwise.
    if given(OPEN_MPI_PROVIDERS).is_none() {
        variables.insert(OPEN_MPI_PROVIDERS.into(), names.clone().into());
    }
    variables.insert("FI_PROVIDER".into(), names.into());
    variables.insert("FI_WEFT_ALIAS".into(), alias.into());

    // After a leading `@`, libfabric prefers the provider that it loads first.
    let path = given("FI_PROVIDER_PATH").unwrap_or_default().to_string_lossy().into_owned();
    let (rule, folders) = path.split_at(usize::from(path.starts_with('@')));
    let folders: Vec<_> = folders.split(':').filter(|folder| !folder.is_empty()).collect();
    let ours = match folders.iter().find(|folder| provider_files::have_alias(folder.as_ref())) {
        Some(folder) => folder.into(),
        None => provider_files::find()?,
    };
    if !provider_files::have_alias(&ours) {
        let file = provider_files::ALIAS_FILE;
        return Err(format!("--as needs {file}, which {} lacks", ours.display()).into());
    }
    let mut path = OsString::from(rule);
    path.push(&ours);
    for folder in folders.into_iter().filter(|folder| ours != Path::new(folder)) {
        path.extend([":", folder].map(OsString::from));
    }
    variables.insert("FI_PROVIDER_PATH".into(), path);
    Ok(())
}

fn given(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The user's `FI_PROVIDER_PATH`, and after it the folder of Weft's files unless it has them.
pub fn provider_path() -> Result<OsString> {
    let Some(mut path) = given("FI_PROVIDER_PATH") else {
        return Ok(provider_files::find()?.into());
    };
    let text = path.to_string_lossy();
    // libfabric reads a leading `@` as a rule for the order of loading.
    let mut folders = text.trim_start_matches('@').split(':');
    if !folders.any(|folder| provider_files::are_in(folder.as_ref())) {
        path.extend([":".into(), provider_files::find()?.into_os_string()]);
    }
    Ok(path)
}

/// Has Open MPI give libfabric's variables to ranks on other hosts. MPICH and Slurm pass on all.
fn pass_to_other_hosts(variables: &mut Variables, unset: &[String], words: &mut [OsString]) {
    let mut patterns = given(OPEN_MPI_5_PATTERNS).unwrap_or("OMPI_*,OPAL_*".into());
    patterns.push(",FI_*");
    variables.insert(OPEN_MPI_5_PATTERNS.into(), patterns);

    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let inherited = inherited.filter(|name| !unset.contains(name));
    let names: BTreeSet<_> = inherited.chain(variables.keys().cloned()).collect();
    let mut names: Vec<_> = names.into_iter().filter(|name| name.starts_with("FI_")).collect();

    // Open MPI 4 has two lists and refuses a job that uses both, so ours joins the user's.
    let value_of = |option: &str| {
        let is_option = |word: &OsString| word.to_string_lossy().trim_start_matches('-') == option;
        words.iter().position(is_option).map(|at| at + 1).filter(|&at| at < words.len())
    };
    let ours_and = |names: &[String], theirs: Option<OsString>| {
        let mut list = OsString::from(names.join(";"));
        list.extend(theirs.into_iter().flat_map(|theirs| [";".into(), theirs]));
        list
    };
    if let Some(at) = value_of("mca_base_env_list") {
        words[at] = ours_and(&names, Some(words[at].clone()));
    } else if let theirs @ Some(_) = given(OPEN_MPI_4_LIST) {
        variables.insert(OPEN_MPI_4_LIST.into(), ours_and(&names, theirs));
    } else {
        // This would otherwise replace what the user's tuning files pass on.
        names.extend(value_of("tune").into_iter().flat_map(|at| passed_on_by(&words[at])));
        variables.insert(OPEN_MPI_4_X_LIST.into(), ours_and(&names, given(OPEN_MPI_4_X_LIST)));
    }
}

/// The arguments of `-x` in Open MPI's tuning `files`.
fn passed_on_by(files: &OsString) -> Vec<String> {
    let texts: Vec<_> = files.to_string_lossy().split(',').flat_map(fs::read_to_string).collect();
    let lines = texts.iter().flat_map(|text| text.lines());
    let words: Vec<_> = lines
        .flat_map(|line| line.split_whitespace().take_while(|w| !w.starts_with('#')))
        .collect();
    words.windows(2).filter(|pair| matches!(pair[0], "-x" | "--x")).map(|p| p[1].into()).collect()
}

fn quoted(word: &OsString) -> String {
    let word = word.to_string_lossy();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,=+@".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
