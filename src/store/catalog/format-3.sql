-- A scope that rests on another's snapshot, which is kept for it.
CREATE TABLE forks (
    scope_id TEXT PRIMARY KEY REFERENCES scopes ON DELETE CASCADE,
    -- No foreign key, since a catalog catches up from the store one scope at a time.
    source_id TEXT NOT NULL,
    number BIGINT NOT NULL,
    root TEXT NOT NULL,
    -- 0 once damage has been found in the fork. New snapshots then store their own copies.
    trusted BIGINT NOT NULL
) WITHOUT ROWID;
CREATE INDEX forks_by_source ON forks (source_id, number);

-- From this format on, a container's state can be 'parked', with JSON as its detail. And a scope
-- whose name begins with a tab has been deleted, and is kept for its forks.
CREATE INDEX scopes_by_name ON scopes (name);

-- The label of the lease that made it.
ALTER TABLE snapshots ADD COLUMN label TEXT;

-- The audit trail.
CREATE TABLE commands (
    scope_id TEXT NOT NULL REFERENCES scopes ON DELETE CASCADE,
    -- Microseconds since the Unix epoch.
    id BIGINT NOT NULL,
    -- JSON.
    record TEXT NOT NULL,
    PRIMARY KEY (scope_id, id)
);

CREATE TABLE previews (
    -- A hash of the link's name, which is itself stored nowhere.
    id TEXT PRIMARY KEY,
    scope_id TEXT NOT NULL REFERENCES scopes ON DELETE CASCADE,
    port BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
) WITHOUT ROWID;
CREATE INDEX previews_by_scope ON previews (scope_id);

-- E2B's sandboxes and snapshots. A row comes before its scope, so it has no foreign key.
CREATE TABLE e2b (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    scope TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- When it times out, or has been paused for too long.
    due_at BIGINT NOT NULL,
    version BIGINT NOT NULL,
    -- JSON.
    terms TEXT NOT NULL
);
CREATE INDEX e2b_by_age ON e2b (tenant, created_at, id);
CREATE INDEX e2b_by_scope ON e2b (tenant, scope);
CREATE INDEX e2b_by_deadline ON e2b (due_at);
