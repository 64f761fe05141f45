PRAGMA application_id = 1802532467;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE attempts (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (run, number)
);
INSERT INTO "attempts" VALUES(1,1,'{"number":1,"strategy":"random","trail":["proposed","running","scored"],"digest":"ab","patch":[[0,1,"two\n"]],"scores":[1.0],"score":1.0,"detail":""}');
CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO "blobs" VALUES('2c8b08da5ce60398e1f19af0e5dccc744df274b826abe585eaba68c525434806',X'6F6E650A');
INSERT INTO "blobs" VALUES('27dd8ed44a83ff94d557f9fd0412ed5a8cbca69ea04922d88c01184a07300a5a',X'74776F0A');
CREATE TABLE files (
    version INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    path TEXT NOT NULL,
    digest TEXT,
    mode INTEGER,
    PRIMARY KEY (version, path)
);
INSERT INTO "files" VALUES(1,'a.txt','2c8b08da5ce60398e1f19af0e5dccc744df274b826abe585eaba68c525434806',420);
INSERT INTO "files" VALUES(2,'a.txt','27dd8ed44a83ff94d557f9fd0412ed5a8cbca69ea04922d88c01184a07300a5a',420);
CREATE TABLE folders (path TEXT PRIMARY KEY);
CREATE TABLE head (version INTEGER NOT NULL REFERENCES versions);
INSERT INTO "head" VALUES(2);
CREATE TABLE pending (
    path TEXT PRIMARY KEY, old TEXT, old_mode INTEGER, new TEXT, new_mode INTEGER
);
CREATE TABLE proposals (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created REAL NOT NULL,
    about TEXT NOT NULL,
    verdict TEXT,
    verdict_for TEXT
);
INSERT INTO "proposals" VALUES(1,1.79858394526979255678e+09,'{"description":"Change a.txt","terms":{"scope":{"paths":[],"kinds":["edit","add","delete","chmod"],"allow_tests":false,"ignore":[]},"level":"low","tests":[],"test_command":null,"protected":{},"packages":[]},"evidence":[]}','{"evidence":[{"kind":"scope","passed":true,"detail":""},{"kind":"syntax","passed":true,"detail":""},{"kind":"security","passed":true,"detail":""},{"kind":"lint","passed":true,"detail":""},{"kind":"honesty","passed":true,"detail":""}],"findings":[],"ok":true,"verified":false,"summary":"Not verified: it was not run"}','');
CREATE TABLE proposed (
    proposal INTEGER NOT NULL REFERENCES proposals ON DELETE CASCADE,
    path TEXT NOT NULL, old TEXT, old_mode INTEGER, new TEXT, new_mode INTEGER,
    PRIMARY KEY (proposal, path)
);
INSERT INTO "proposed" VALUES(1,'a.txt','2c8b08da5ce60398e1f19af0e5dccc744df274b826abe585eaba68c525434806',420,'27dd8ed44a83ff94d557f9fd0412ed5a8cbca69ea04922d88c01184a07300a5a',420);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created REAL NOT NULL,
    problem TEXT NOT NULL,
    baseline TEXT NOT NULL
);
INSERT INTO "runs" VALUES(1,1.79858394547789597508e+09,'0123','{"seeds":[1],"scores":[0.5],"seconds":0.1,"jitter":0.0,"has_new_cases":false}');
CREATE TABLE versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    parent INTEGER REFERENCES versions,
    kind TEXT NOT NULL,
    label TEXT NOT NULL,
    created REAL NOT NULL,
    digest TEXT NOT NULL,
    visited INTEGER NOT NULL
);
INSERT INTO "versions" VALUES(1,NULL,'original','before any change',1.79858394545539712911e+09,'452f765373893ee37a5127ec8bcb510165e897ed7a58158e4181c6397b6e6219',1);
INSERT INTO "versions" VALUES(2,1,'change','Change a.txt',1.79858394546759247775e+09,'b7aff15cad32b299476de5a799b126bb72e764d89e762af390666a3f13d35a1e',1);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('proposals',1);
INSERT INTO "sqlite_sequence" VALUES('versions',2);
INSERT INTO "sqlite_sequence" VALUES('runs',1);
COMMIT;
