//! The import at start-up, which applies only the changes in the file since the last start.

use foldhash::HashSet;
use serde_json::{Value as Json, json};
use trivium_broker::admin::Admin;

use super::history::{Digest, ImportHistory, ImportRecord, compute_digest};
use super::items::{Entry, FieldValues, Item, ItemId, to_canonical_text};
use super::{Definitions, DefinitionsFile, apply_all, compat};
use crate::error::Result;
use crate::resources::bindings::DestinationType;
use crate::resources::users::User;

/// Fails only for the first file that a broker is given. Later, an error is logged.
pub fn import_changes(file: DefinitionsFile, admin: &Admin) -> Result<()> {
    let history = ImportHistory::load(admin)?;
    match apply_changes(file, admin, &history) {
        Err(error) if !history.is_empty() => {
            tracing::error!("the definitions file is not applied: {:?}", error.to_string());
            Ok(())
        }
        outcome => outcome,
    }
}

fn apply_changes(mut file: DefinitionsFile, admin: &Admin, history: &ImportHistory) -> Result<()> {
    compat::remove_unsupported(&mut file, None, admin)?;
    let mut selector = ChangeSelector::new(admin, history)?;
    file.definitions.retain_items(|item| selector.select_fields(item));
    if selector.selected_count > 0 {
        apply_all(&file.definitions, None, admin.broker())?;
    }
    history.save(admin, &selector.imported)?;
    admin.sync()?;
    file.notes.append(&mut selector.notes);
    file.log_notes();
    if history.is_unknown() {
        tracing::warn!(
            added = ?selector.added,
            "the data directory has no record of earlier imports, so existing definitions are kept \
             and only missing ones are added; `trivium ctl import_definitions` overwrites them"
        );
    }
    Ok(())
}

struct ChangeSelector<'a> {
    admin: &'a Admin,
    history: &'a ImportHistory,
    /// The items that the broker has.
    existing: HashSet<ItemId>,
    /// The keys of the existing items' fields, if the history is unknown.
    existing_keys: HashSet<Digest>,
    /// The items that this import creates.
    created: HashSet<ItemId>,
    /// The fields of the file that are applied now or were applied before.
    imported: ImportRecord,
    selected_count: usize,
    /// The descriptions of the selected items, if the history is unknown.
    added: Vec<String>,
    notes: Vec<String>,
}

impl<'a> ChangeSelector<'a> {
    fn new(admin: &'a Admin, history: &'a ImportHistory) -> Result<Self> {
        let (mut existing, mut existing_keys) = (HashSet::default(), HashSet::default());
        Definitions::from_broker(admin, |queue| queue.owner().is_none())?.retain_items(|item| {
            if history.is_unknown() {
                existing_keys.extend(item.fields.keys().map(|name| compute_key(&item.id, name)));
            }
            existing.insert(item.id);
            FieldValues::new()
        });
        // An export omits the predeclared exchanges.
        for exchange in admin.exchanges(None)? {
            let vhost = Some(exchange.vhost());
            existing.insert(ItemId::for_endpoint(
                DestinationType::Exchange,
                exchange.name(),
                vhost,
            ));
        }
        Ok(Self {
            admin,
            history,
            existing,
            existing_keys,
            created: HashSet::default(),
            imported: ImportRecord::new(),
            selected_count: 0,
            added: Vec::new(),
            notes: Vec::new(),
        })
    }

    /// Returns the fields of `item` that must be applied.
    fn select_fields(&mut self, mut item: Item<'_>) -> FieldValues {
        let fields = item.fields.iter().map(|(name, value)| self.compare_field(&item, name, value));
        let (digests, is_changed_by_field): (Vec<_>, Vec<_>) = fields.unzip();
        let exists = self.existing.contains(&item.id);
        let should_create = !exists
            && (is_changed_by_field.contains(&true)
                || is_ephemeral(item.entry)
                || item.dependencies.iter().any(|id| self.created.contains(id)));
        if !should_create {
            let mut is_changed_by_field = is_changed_by_field.into_iter();
            item.fields.retain(|_, _| is_changed_by_field.next() == Some(true));
        }
        if !item.fields.is_empty() {
            // An item with a conflict is not recorded, so that each start tries it again.
            if let Some(conflict) = self.find_conflict(&item) {
                self.notes.push(format!("{}: {conflict}", item.id));
                return FieldValues::new();
            }
            self.selected_count += 1;
            self.added.extend(self.history.is_unknown().then(|| item.id.to_string()));
            self.created.extend(should_create.then_some(item.id));
        }
        self.imported.extend(digests);
        item.fields
    }

    /// Returns the digests of a field's key and value, and whether the field has changed in the file.
    fn compare_field(&self, item: &Item<'_>, name: &str, value: &Json) -> ((Digest, Digest), bool) {
        let key = compute_key(&item.id, name);
        let is_new = |value: &Digest| {
            !self.existing_keys.contains(&key) && !self.history.contains(&key, value)
        };
        let (Entry::User(user @ User { password: Some(password), .. }), "password") =
            (item.entry, name)
        else {
            let value = compute_digest(to_canonical_text(value.clone()));
            return ((key, value), is_new(&value));
        };
        let digest_with = |tags: &[String]| {
            compute_digest(self.admin.fingerprint_password(&user.name, password, tags))
        };
        let value = digest_with(user.tags.as_ref().map_or(&[], |tags| &tags.0));
        // A fingerprint depends on whether the user has a management tag, which may have changed.
        let has_new_tags = || {
            self.existing.contains(&item.id)
                && item
                    .fields
                    .get("tags")
                    .is_some_and(|tags| self.compare_field(item, "tags", tags).1)
        };
        let had_other_tags = || {
            [&[][..], &["management".into()]].into_iter().any(|tags| !is_new(&digest_with(tags)))
        };
        ((key, value), is_new(&value) && !(has_new_tags() && had_other_tags()))
    }

    /// Describes the later change that keeps `item` from being applied.
    fn find_conflict(&self, item: &Item<'_>) -> Option<String> {
        let is_missing = |id: &&ItemId| !self.existing.contains(id) && !self.created.contains(id);
        if let Some(missing) = item.dependencies.iter().find(is_missing) {
            // In a first import that is an error in the file, which the dry run reports.
            return (!self.history.is_empty()).then(|| format!("{missing} does not exist"));
        }
        // Redeclaring an existing item changes nothing, and fails if the settings differ.
        let redeclared = match item.entry {
            Entry::Exchange(exchange) => {
                let vhost = exchange.vhost.as_deref()?;
                self.admin.exchange(vhost, &exchange.name).ok()?;
                exchange.declare(&mut self.admin.client(vhost).ok()?)
            }
            Entry::Queue(queue) => {
                let vhost = queue.vhost.as_deref()?;
                self.admin.queue(vhost, &queue.name).ok()?;
                queue.declare(&mut self.admin.client(vhost).ok()?).map(drop)
            }
            _ => Ok(()),
        };
        redeclared.err().map(|error| error.to_string().replace(char::is_control, " "))
    }
}

fn compute_key(id: &ItemId, field_name: &str) -> Digest {
    compute_digest(json!([id, field_name]).to_string())
}

/// Whether the broker deletes `entry` automatically, so that its absence is not an operator's
/// change.
fn is_ephemeral(entry: Entry<'_>) -> bool {
    let (durable, auto_delete, has_expiry) = match entry {
        Entry::Exchange(exchange) => (exchange.durable, exchange.auto_delete, false),
        Entry::Queue(queue) => {
            let has_expiry = queue.arguments.0.as_table().get("x-expires").is_some();
            (queue.durable, queue.auto_delete, has_expiry)
        }
        _ => return false,
    };
    durable.is_some_and(|durable| !durable.0) || auto_delete.0 || has_expiry
}
