# Rules in Kingfisher's format, for what its own catalog lacks. In each pattern, the one capturing group is the secret.
rules:
  # The catalog knows a W&B key only in a plain assignment. The key looks like a commit hash, so its context decides.
  - name: a W&B key
    id: isosweep.wandb-key
    pattern: |
      (?xi)
      (?:
        wandb [\ \t]+ login (?: [\ \t]+ -[^\s;&|]{1,100} | [\ \t]+ https?://[^\s;&|]{1,100} | [\ \t]+ \\\s+ ){0,4}
        | wandb\.login\( [^()]{0,100}?
        | login\( \s{0,40} key
        | wandb [\w.-]{0,12}? key \b [^\n;&|()]{0,40}?
        | wandb["']?: \s [^\#]{0,200}? \s ["']?key
        | api\.wandb\.ai \s+ login \s+ \S{1,40} \s+ password
      )
      [\s"'\\=:-]{1,8} (?:local-)?
      ([0-9a-f]{40}) \b
    min_entropy: 0.9
    confidence: medium

  - name: one of isosweep's tokens
    id: isosweep.token
    pattern: |
      (?x)
      \b SWEEP_ (?:AGENT_|OPERATOR_)? TOKEN ["'\\\]\ \t=:,]{1,8}
      ([\w+/-]{16,})
    pattern_requirements:
      min_digits: 1
    min_entropy: 0.9
    confidence: medium

  # The catalog has a rule for each provider, and none for a key whose provider is not named beside it.
  - name: a key
    id: isosweep.named-key
    pattern: |
      (?xi)
      (?: (?:api|access|auth|kaggle|private|secret) [_-]? key | secret | token | password )
      (?: \s{0,2}:\s{0,2}str | \s{1,40}value: )?
      ["'\\\]\ \t=:,-]{1,8}
      (
        (?:[a-z]{2,8}[_-]){0,2} [a-z0-9]{20,}
        | [a-z0-9+/]{40}
        | [0-9a-f]{8} (?:-[0-9a-f]{4}){3} -[0-9a-f]{12}
      )
      (?: ["'\s\\,;&)}=`] | $ )
    pattern_requirements:
      min_digits: 2
    min_entropy: 0.9
    confidence: medium

  # The catalog knows a password only in a URL, and not in one that names a SQLAlchemy driver.
  - name: a password
    id: isosweep.password
    pattern: |
      (?x)
      (?:
        (?i:password|passwd) ["'\\\]\ ]{0,4} [=:] \ {0,2} \\?["']
        | PASSWORD (?:=|:\ )
        | \b [a-z]{3,12} \+ [a-z0-9]{2,16} :// [\w.-]{1,64} :
      )
      ([^\s"'\\$<{(\[@/*%][^\s"'\\$<{(\[@/]{7,100})
      (?: ["'\s\\@] | $ )
    pattern_requirements:
      min_digits: 1
    min_entropy: 2
    confidence: medium
