sacctmgr -i modify account root set MaxTRESPerJob=gres/mig=0
sacctmgr -i modify qos normal set Flags+=DenyOnLimit
sacctmgr -i add qos pods
