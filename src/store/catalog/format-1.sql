-- Times are milliseconds since the Unix epoch.

CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE scopes (
    -- Random, and new after a delete. It is the folder of the scope's packs.
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    template TEXT NOT NULL,
    -- Grows with each change of owner.
    epoch BIGINT NOT NULL,
    -- The number of the current snapshot, or 0.
    head BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    UNIQUE (tenant, name)
) WITHOUT ROWID;

CREATE TABLE snapshots (
    scope_id TEXT NOT NULL REFERENCES scopes ON DELETE CASCADE,
    number BIGINT NOT NULL,
    -- The hash of the tree's top level, in hex.
    root TEXT NOT NULL,
    -- JSON. Without one, the scope takes its template's image.
    image TEXT,
    origin TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    files BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    changed_files BIGINT NOT NULL,
    bytes_written BIGINT NOT NULL,
    -- 1 if the workspace's owners are those of a tar, and not yet those of a sandbox.
    imported BIGINT NOT NULL,
    PRIMARY KEY (scope_id, number)
) WITHOUT ROWID;

CREATE TABLE snapshot_names (
    scope_id TEXT NOT NULL,
    name TEXT NOT NULL,
    number BIGINT NOT NULL,
    PRIMARY KEY (scope_id, name),
    FOREIGN KEY (scope_id, number) REFERENCES snapshots ON DELETE CASCADE
) WITHOUT ROWID;

CREATE TABLE packs (
    scope_id TEXT NOT NULL REFERENCES scopes ON DELETE CASCADE,
    -- Where two packs hold one object, the later is read.
    position BIGINT NOT NULL,
    id TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    objects BIGINT NOT NULL,
    -- 0 once damage has been found in the scope. New snapshots then store their own copies.
    trusted BIGINT NOT NULL DEFAULT 1,
    PRIMARY KEY (scope_id, position)
) WITHOUT ROWID;

-- A reader that does not own the scope. Nothing is collected from under it.
CREATE TABLE pins (
    id TEXT PRIMARY KEY,
    scope_id TEXT NOT NULL REFERENCES scopes ON DELETE CASCADE,
    expires_at BIGINT NOT NULL
);

-- A row is written before its container is made, and removed after its container is.
CREATE TABLE containers (
    name TEXT PRIMARY KEY,
    -- The machine that it is on. Empty in SQLite.
    replica TEXT NOT NULL,
    scope_id TEXT REFERENCES scopes,
    -- For a container of a pool: the instance that keeps it.
    holder TEXT,
    -- 1 while it holds the scope's files.
    in_use BIGINT NOT NULL,
    -- Once another replica has taken the scope over: the root of the head at that time, or ''.
    -- A container that is neither in use nor stranded is removed, and never saved.
    stranded_at TEXT,
    -- JSON.
    facts TEXT NOT NULL,
    save_error TEXT
);
CREATE INDEX containers_by_scope ON containers (scope_id);
CREATE INDEX containers_by_replica ON containers (replica);
CREATE UNIQUE INDEX one_container_in_use ON containers (scope_id) WHERE in_use = 1;

CREATE TABLE services (
    scope_id TEXT NOT NULL REFERENCES scopes ON DELETE CASCADE,
    name TEXT NOT NULL,
    -- JSON.
    definition TEXT NOT NULL,
    PRIMARY KEY (scope_id, name)
);

-- Deleted scopes whose packs are still to be erased.
CREATE TABLE deleted_scopes (
    id TEXT PRIMARY KEY
);

-- One-request turns with an Idempotency-Key that have begun, so that none runs again after a restart.
CREATE TABLE spent_keys (
    -- A hash of the tenant, the key and the request.
    key TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
) WITHOUT ROWID;
CREATE INDEX spent_keys_by_age ON spent_keys (expires_at);
