-- Grows with each change that the store's records repeat. 0 until the scope has a record.
ALTER TABLE scopes ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;

-- The history and the retention with which the scope was last collected.
ALTER TABLE scopes ADD COLUMN collected TEXT;

-- The sandbox's user when the snapshot was saved, if that is known.
ALTER TABLE snapshots ADD COLUMN sandbox_user TEXT;

-- 1 if a lease or a service has run in the container since its last save.
ALTER TABLE containers ADD COLUMN dirty BIGINT NOT NULL DEFAULT 1;

-- JSON: the boot in which the container's files were last known to be whole.
ALTER TABLE containers ADD COLUMN boot TEXT;

-- The scopes that came from another catalog, each with its head at that time.
CREATE TABLE migrated (
    scope_id TEXT PRIMARY KEY,
    head BIGINT NOT NULL
);
