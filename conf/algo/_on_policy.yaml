# The base of the on-policy actor-critics. OnPolicySettings declares their keys.
