sacctmgr -i add account "$account"
sacctmgr -i add user "$user" Account="$account" QOS=pods DefaultQOS=pods \
  GrpTRES="gres/gpu=$gpus,gres/mig=$slices" MaxTRESPerJob="gres/mig=$slices"
